#pragma once

#include <stdexcept>

namespace ingot {

/// The base of every exception that Ingot throws.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A file is missing, unreadable or unwritable.
struct FileError : Error {
  using Error::Error;
};

/// A model is damaged, or breaks an operator's rules.
struct ModelError : Error {
  using Error::Error;
};

/// A valid model needs something that Ingot lacks.
struct UnsupportedError : ModelError {
  using ModelError::ModelError;
};

/// An option has a value that cannot be honoured.
struct OptionError : Error {
  using Error::Error;
};

/// A request has the wrong names, types or shapes, or data that an operator rejects.
struct InputError : Error {
  using Error::Error;
};

/// A device, its driver or one of its libraries is absent or has failed.
struct DeviceError : Error {
  using Error::Error;
};

struct OutOfMemoryError : DeviceError {
  using DeviceError::DeviceError;
};

/// A bug in Ingot.
struct InternalError : Error {
  using Error::Error;
};

}  // namespace ingot
