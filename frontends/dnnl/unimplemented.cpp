// What Kiln does not do. A program that only mentions these must still load.
#include <oneapi/dnnl/dnnl_common.h>

// Their arguments are never read, so they are defined without the headers that declare those.
#define KILN_UNIMPLEMENTED(name) \
  extern "C" DNNL_API dnnl_status_t dnnl_##name() { return dnnl_unimplemented; }

KILN_UNIMPLEMENTED(memory_desc_create_with_coo_encoding)
KILN_UNIMPLEMENTED(memory_desc_create_with_csr_encoding)
KILN_UNIMPLEMENTED(memory_desc_create_with_grouped_encoding)
KILN_UNIMPLEMENTED(memory_desc_create_with_packed_encoding)
KILN_UNIMPLEMENTED(primitive_create_from_cache_blob)
KILN_UNIMPLEMENTED(primitive_get_cache_blob)
KILN_UNIMPLEMENTED(query_profiling_data)
KILN_UNIMPLEMENTED(reset_profiling)
KILN_UNIMPLEMENTED(impl_notify_profiling_complete)
KILN_UNIMPLEMENTED(impl_zero_pad)
KILN_UNIMPLEMENTED(graph_sycl_interop_allocator_create)
KILN_UNIMPLEMENTED(graph_sycl_interop_compiled_partition_execute)
KILN_UNIMPLEMENTED(graph_sycl_interop_compiled_partition_execute_v2)
KILN_UNIMPLEMENTED(graph_sycl_interop_make_engine_with_allocator)
