#pragma once

#include <stdexcept>

namespace nearlight {

/// The base of everything that Nearlight throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument has the wrong shape, dtype, device or value. The message names it.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The device asked for does not exist or cannot be used. The message says why.
class DeviceUnavailable : public Error {
 public:
  using Error::Error;
};

/// An allocation failed. The library stays usable.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// The CUDA runtime or one of its libraries reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace nearlight
