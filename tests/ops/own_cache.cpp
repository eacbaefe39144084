// Unless the caller chooses folders, compiled kernels stay in the build's, out of the user's own caches.
#include <cstdlib>

namespace {

[[maybe_unused]] const int caches_set = setenv("KILN_CACHE_DIR", KILN_TEST_CACHE "/kiln", 0) +
                                        setenv("POCL_CACHE_DIR", KILN_TEST_CACHE "/pocl", 0) +
                                        setenv("CUDA_CACHE_PATH", KILN_TEST_CACHE "/cuda", 0);

}  // namespace
