#pragma once

#include <mutex>
#include <optional>

#include "targets/gpu/device/driver.h"
#include "targets/hip/compilers.h"

namespace ingot::hip {

/// Builds with the first installed compiler that can build a trial kernel for the chip. It looks for one only
/// when asked, and the lack of one is an error only in `compile`, so that a saved program needs none.
class HipToolchain final : public gpu::Toolchain {
 public:
  /// `chip` is `known`'s, with a device's own figures.
  HipToolchain(const KnownChip& known, gpu::Chip chip) : known_(known), chip_(std::move(chip)) {}

  const gpu::Chip& chip() const override { return chip_; }
  std::string identity() const override { return search().identity; }
  std::string code_extension() const override { return ".hsaco"; }
  bool can_compile() const override { return search().compiler.has_value(); }
  std::string compile(const std::string& source, std::span<const gpu::EmbeddedHeader> headers) const override;

  /// The compiler's files. Throws a DeviceError that says why there is none.
  std::string compiler_name() const;

 private:
  struct Search {
    std::optional<Compiler> compiler;
    std::string identity;
    /// What was wrong with each one before it.
    std::string refusals;
  };

  const Search& search() const;
  const Compiler& compiler() const;

  const KnownChip& known_;
  gpu::Chip chip_;
  mutable std::once_flag searched_;
  mutable Search search_;
};

}  // namespace ingot::hip
