#pragma once

#include <dlfcn.h>

#include <initializer_list>

#include "base/errors.hpp"

namespace kiln::gpu {

/// A vendor's library, opened at run time and never closed.
class Library {
 public:
  /// Opens the first of the files that is found.
  Library(std::string_view what, std::initializer_list<const char*> files) : what_(what) {
    std::string first_reason;
    for (const char* file : files) {
      handle_ = dlopen(file, RTLD_NOW | RTLD_LOCAL);
      if (handle_) return;
      if (first_reason.empty()) first_reason = dlerror();
    }
    unsupported("{} was not found ({})", what, first_reason);
  }

  template <class Function>
  Function* find(const char* name) const {
    void* address = dlsym(handle_, name);
    if (!address) unsupported("{} is too old: it lacks {}", what_, name);
    return reinterpret_cast<Function*>(address);
  }

 private:
  std::string_view what_;
  void* handle_ = nullptr;
};

/// One of its functions. A call checks the status that it returns; `unchecked` is for destructors and queries.
template <class Function, auto Check>
struct Checked {
  Checked(const Library& library, const char* name) : unchecked(library.find<Function>(name)), name(name) {}

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    Check(unchecked(arguments...), name);
  }
  /// For a function that returns an object, and takes a place for its status last.
  template <class... Arguments>
  auto make(Arguments... arguments) const {
    int status = 0;
    auto object = unchecked(arguments..., &status);
    Check(status, name);
    return object;
  }

  Function* unchecked;
  const char* name;
};

}  // namespace kiln::gpu
