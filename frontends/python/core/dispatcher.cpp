// Finds the program that serves a call, and runs it. A call that has been seen before runs no Python code.
#include <algorithm>
#include <memory>

#include "arrays.hpp"

namespace kiln::python {
namespace {

/// All that a program depends on but the arrays' sizes: their types and ranks, and every other argument.
struct Key {
  std::string bytes;
  std::vector<nb::object> objects;  ///< Arguments of other types than Python's own, which compare with ==.

  bool operator==(const Key& other) const {
    return bytes == other.bytes &&
           std::ranges::equal(objects, other.objects, [](nb::handle a, nb::handle b) { return a.is(b) || a.equal(b); });
  }
};

/// A call's arguments, split into a key and arrays. The arrays are in the order of kiln._trees.map_leaves.
class Call {
 public:
  Call(const nb::args& args, const nb::kwargs& kwargs, nb::handle traced_type) : traced_type_(traced_type) {
    key.bytes.reserve(128);
    for (const nb::handle argument : args) add(argument, 0);
    if (!kwargs.empty()) add(kwargs, 0);
    put('d', arrays.device().index << 8 | static_cast<int>(arrays.device().kind));
  }

  Key key;
  Arrays arrays;
  bool is_traced = false;

 private:
  static constexpr int max_depth = 32;

  template <class T>
  void put(char tag, T value) {
    key.bytes.push_back(tag);
    key.bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void put_object(nb::handle object) {
    key.bytes.push_back('o');
    key.objects.push_back(nb::borrow(object));
  }

  /// Builtin types live for ever, so their address stands for them.
  void put_type(nb::handle object) {
    if (PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE)) return put_object(object.type());
    put('t', reinterpret_cast<uintptr_t>(object.type().ptr()));
  }

  void add(nb::handle object, int depth) {
    if (depth > max_depth) throw Error(Error::Kind::invalid, "an argument contains itself, or is nested too deeply");
    PyObject* const raw = object.ptr();
    int64_t integer = 0;
    if (object.is_none() || PyBool_Check(raw)) {
      put('c', reinterpret_cast<uintptr_t>(raw));
    } else if (PyFloat_CheckExact(raw)) {
      put('f', PyFloat_AS_DOUBLE(raw));  // By its bits, so -0 is not 0 and NaN is itself.
    } else if (PyLong_CheckExact(raw) && nb::try_cast(object, integer)) {
      put('i', integer);
    } else if (PyUnicode_CheckExact(raw)) {
      put_object(object);
    } else if (PyTuple_Check(raw) || PyList_Check(raw)) {
      put_type(object);
      put('n', nb::len(object));
      for (const nb::handle item : object) add(item, depth + 1);
    } else if (PyDict_Check(raw)) {
      add_dict(object, depth);
    } else if (is_array(object)) {
      arrays.add(object);
      put('a', arrays.views().back().dtype);
      key.bytes.push_back(static_cast<char>(arrays.views().back().shape.size()));
    } else {
      add_other(object, depth);
    }
  }

  void add_dict(nb::handle object, int depth) {
    put_type(object);
    put('n', nb::len(object));
    for (const nb::handle name : object) {  // Not PyDict_Next, which ignores an OrderedDict's order.
      add(name, depth + 1);
      add(nb::object(object[name]), depth + 1);
    }
  }

  void add_other(nb::handle object, int depth) {
    put_type(object);
    if (is_numpy_scalar(object)) return add(object.attr("item")(), depth + 1);
    if (nb::isinstance(object, traced_type_)) {
      is_traced = true;
    } else if (PyObject_Hash(object.ptr()) != -1) {
      put_object(object);
    } else {
      PyErr_Clear();
      throw Error(
          Error::Kind::invalid,
          "an argument is an array, a hashable object, or a list, tuple or dict of those; not " + class_name(object));
    }
  }

  nb::handle traced_type_;
};

struct Entry {
  Key key;
  Program program;
  nb::object rebuild;  ///< Makes the function's result from a list of outputs; None if it is the only output.
  uint64_t last_use = 0;

  bool fits(const std::vector<View>& views) const {
    const auto same_size = [](int64_t declared, int64_t size) { return declared == size || declared == dynamic; };
    return std::ranges::equal(program.inputs(), views, [&](const Port& port, const View& view) {
      return std::ranges::equal(port.shape, view.shape, same_size);
    });
  }
};

/// The base of kiln.Function, which supplies `_compile` and `_apply`. The GIL guards it.
class Dispatcher {
 public:
  Dispatcher(nb::handle traced_type, size_t capacity, bool takes_out, bool names_device)
      : traced_type_(nb::borrow(traced_type)),
        out_name_("out"),
        capacity_(capacity),
        takes_out_(takes_out),
        names_device_(names_device) {}

  nb::object call(const nb::args& args, const nb::kwargs& kwargs) {
    nb::object out = nb::none();
    if (takes_out_ && !kwargs.empty()) out = kwargs.attr("pop")(out_name_, out);
    const Call call(args, kwargs, traced_type_);
    if (call.is_traced) {
      if (!out.is_none()) throw Error(Error::Kind::invalid, "out= takes effect on arrays only, not on traced values");
      return nb::find(this).attr("_apply")(args, kwargs);
    }
    const std::shared_ptr<Entry> entry = find(call, args, kwargs);
    if (!out.is_none() && !PyTuple_Check(out.ptr()) && !PyList_Check(out.ptr())) out = nb::make_tuple(out);
    const nb::list outputs =
        run(entry->program, call.arrays, out, run_options(entry->program, call.arrays, names_device_));
    return entry->rebuild.is_none() ? nb::object(outputs[0]) : entry->rebuild(outputs);
  }

  Program program(const nb::args& args, const nb::kwargs& kwargs) {
    const Call call(args, kwargs, traced_type_);
    if (call.is_traced) throw Error(Error::Kind::invalid, "expected arrays, not traced values");
    return find(call, args, kwargs)->program;
  }

  size_t size() const { return entries_.size(); }
  void clear() { std::exchange(entries_, {}); }

  /// Lets Python free a cycle, such as an object whose compiled method has it in a key.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const auto& entry : nb::inst_ptr<Dispatcher>(self)->entries_) {
      Py_VISIT(entry->rebuild.ptr());
      for (const nb::object& object : entry->key.objects) Py_VISIT(object.ptr());
    }
    return 0;
  }

  static int break_cycles(PyObject* self) {
    if (nb::inst_ready(self)) nb::inst_ptr<Dispatcher>(self)->clear();
    return 0;
  }

 private:
  // Comparing keys, compiling and freeing an entry can each run Python code, and so let another thread change the list.
  std::shared_ptr<Entry> find(const Call& call, const nb::args& args, const nb::kwargs& kwargs) {
    std::vector<Program> siblings;
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (entries_[i]->key.bytes != call.key.bytes) continue;
      std::shared_ptr<Entry> entry = entries_[i];
      if (entry->key != call.key) continue;
      if (entry->fits(call.arrays.views())) {
        entry->last_use = ++clock_;
        return entry;
      }
      siblings.push_back(entry->program);
    }

    nb::list inputs;
    for (const View& view : call.arrays.views()) inputs.append(nb::make_tuple(view.dtype, view.shape));
    const nb::object compiled =
        nb::find(this).attr("_compile")(args, kwargs, inputs, std::move(siblings), call.arrays.device().name());
    auto entry = std::make_shared<Entry>(Entry{call.key, nb::cast<Program>(compiled[0]), compiled[1], ++clock_});
    entries_.push_back(entry);
    if (entries_.size() > capacity_) {
      // A CUDA graph may still refer to a program that it captured.
      const auto stalest = std::ranges::min_element(
          entries_, {}, [](const auto& held) { return std::pair(held->program.is_captured(), held->last_use); });
      const std::shared_ptr<Entry> freed_last = *stalest;
      entries_.erase(stalest);
    }
    return entry;
  }

  nb::object traced_type_;
  nb::str out_name_;
  size_t capacity_;
  bool takes_out_, names_device_;
  std::vector<std::shared_ptr<Entry>> entries_;  ///< Oldest first, so a call keeps the program that it first got.
  uint64_t clock_ = 0;
};

}  // namespace

void bind_dispatcher(nb::module_& module) {
  const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Dispatcher::traverse)},
                               {Py_tp_clear, reinterpret_cast<void*>(Dispatcher::break_cycles)},
                               {0, nullptr}};
  nb::class_<Dispatcher>(module, "Dispatcher", nb::type_slots(slots))
      .def(nb::init<nb::handle, size_t, bool, bool>())
      .def("__call__", &Dispatcher::call)
      .def("_program", &Dispatcher::program)
      .def("cache_size", &Dispatcher::size, "How many programs are cached.")
      .def("cache_clear", &Dispatcher::clear, "Drops the cached programs, so that the next call traces again.");
}

}  // namespace kiln::python
