#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/lru_cache.h"
#include "llm/architecture/decoder.h"
#include "llm/generation/alternatives.h"
#include "llm/generation/sampler.h"
#include "llm/generation/scheduler.h"

namespace ingot::llm {

/// Takes the decoder's model. Its options must name the target.
Program compile_decoder(Decoder& decoder, const Capacity& capacity);

/// What changes when an adapter is added.
struct AdapterUpdate {
  /// Set if the one before had no room. The pages are then lost.
  std::optional<Program> program;
  /// The rows of the slots from 1 on, of which the last is new.
  std::vector<Tensor> rows;
};

/// Runs steps: the decoder over its pages, and then the sampler. A step may be submitted before the one
/// before it has been read, since a sampled token reaches the next step on the device.
class ModelRunner {
 public:
  /// Takes the decoder's model. `device` is that of the target which its options name.
  ModelRunner(Decoder& decoder, const Capacity& capacity, std::shared_ptr<Device> device);
  ~ModelRunner();

  const std::string& target() const { return target_; }
  bool is_remote() const { return lane_.is_remote(); }
  std::size_t prepared_steps() const { return requests_.size(); }

  /// For each chunk of a step. They last until the second submit after that step's.
  struct Results {
    std::span<const Token> tokens;
    std::span<const float> logprobs;
  };
  /// At most one other step may be unread.
  void submit(const Step& step);
  /// Waits for the oldest step that is unread.
  Results read();
  /// For a chunk of that step, whose sampling asks for so many.
  std::vector<std::pair<Token, float>> alternatives(std::int64_t row, std::int64_t count) const {
    return alternatives_.read(static_cast<int>((read_ - 1) % 2), row, count);
  }
  /// After a failure: drops the unread steps, and the contents of the pages.
  void reset();
  /// No step may be unread.
  void update(const AdapterUpdate& update);

 private:
  /// The sizes that a step is padded to.
  struct Bucket {
    std::int64_t tokens = 0;
    std::int64_t rows = 0;
    std::int64_t pages = 0;
    auto operator<=>(const Bucket&) const = default;
  };
  struct Flight {
    std::vector<Event> requests;
    Tensor results;
    std::shared_ptr<gpu::Event> arrival;
  };

  void make_pages();
  Bucket bucket_for(const Step& step) const;
  StagedRequest& request_for(const Bucket& bucket);

  const Capacity capacity_;
  const bool has_long_rope_;
  const Lane lane_;
  Sampler sampler_;
  Alternatives alternatives_;
  Program program_;
  const std::string target_;
  std::optional<State> pages_;
  /// All steps share it. Undefined on the host, where a step holds none once it has run.
  Tensor undo_log_;
  /// Undefined until there is an adapter.
  Tensor adapter_weights_;
  LruCache<Bucket, StagedRequest> requests_;
  std::array<Flight, 2> flights_;
  std::int64_t submitted_ = 0;
  std::int64_t read_ = 0;
};

}  // namespace ingot::llm
