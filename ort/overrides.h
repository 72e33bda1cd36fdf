#pragma once

#include <map>

#include "api.h"

namespace ingot::ort {

/// Which weights a session was given with AddInitializer. Their values show only in a request, and the caller
/// may change them between requests, so to Ingot they are inputs.
class Overrides {
 public:
  explicit Overrides(const OrtSessionOptions* session);

  bool contains(const std::string& name) const;
  /// Whether the value is a constant of the model, and the session has another in its place.
  bool replaces(const OrtValueInfo* value) const;
  /// Whether it is a constant that a program can be compiled with.
  bool is_fixed(const OrtValueInfo* value) const;

 private:
  Owned<OrtSessionOptions> copy_;
  Owned<OrtValue> probe_;
  mutable std::map<std::string, bool> answers_;
};

}  // namespace ingot::ort
