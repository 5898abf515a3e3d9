// An exiting Python before 3.14 unwinds a daemon thread from wherever that next asks for the GIL. Our frames
// would then free objects without the GIL, or abort the process, so such a thread sleeps instead.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>
#include <utility>

namespace nearlight::binding {

/// That unwinding is the one exception for which C++ has no pointer.
inline void sleep_if_unwound(const std::exception_ptr& caught = std::current_exception()) {
  while (!caught) pause();
}

/// For a function that may let go of the GIL, as any that is written in Python does.
template <class... Arguments>
nanobind::object call_python(nanobind::handle function, Arguments&&... arguments) {
  try {
    return function(std::forward<Arguments>(arguments)...);
  } catch (...) {
    sleep_if_unwound();
    throw;
  }
}

}  // namespace nearlight::binding
