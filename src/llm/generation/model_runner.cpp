#include "llm/generation/model_runner.h"

#include <algorithm>
#include <bit>

#include "base/check.h"
#include "base/log.h"
#include "ingot/model_builder.h"
#include "runtime/program_impl.h"

namespace ingot::llm {
namespace {

/// Fewer than an executable keeps captured graphs for.
constexpr std::size_t most_requests = 192;
constexpr std::int64_t least_table_pages = 16;

std::int64_t power_of_two(std::int64_t count) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(count));
}

/// 1, 2, 4, 8, 16, 24, ... 64, and then four sizes to each doubling.
std::int64_t padded(std::int64_t count) {
  return count <= 8 ? power_of_two(count)
                    : round_up(count, std::max<std::int64_t>(8, power_of_two(count) / 8));
}

Options place_of(const Decoder& decoder) {
  return {
      .target = decoder.options.target, .device = decoder.options.device, .threads = decoder.options.threads};
}

bool wants_alternatives(const Chunk& chunk) {
  return chunk.samples && chunk.sequence->sampling->top_logprobs > 0;
}

/// In place of `tokens` the model takes `fed`, where a negative number is an index from the end of
/// `previous`.
Model with_feedback(Model model, std::int64_t most_rows) {
  std::vector<ValueInfo>& inputs = model.graph.inputs;
  const auto tokens = std::ranges::find(inputs, "tokens", &ValueInfo::name);
  INGOT_CHECK(tokens != inputs.end());
  tokens->name = "fed";
  ModelBuilder b(std::move(model));
  std::vector<ModelNode> decoder = b.take_nodes();
  const std::string zero = b.scalar(0, DType::i32);
  const std::string sampled =
      b.node("Gather", {b.input("previous", DType::i32, {most_rows}), b.node("Min", {"fed", zero})});
  b.node_into({"tokens"}, "Where", {b.node("Less", {"fed", zero}), sampled, "fed"});
  for (ModelNode& node : decoder) b.append(std::move(node));
  return b.build();
}

}  // namespace

Program compile_decoder(Decoder& decoder, const Capacity& capacity) {
  for (ValueInfo& input : decoder.model.graph.inputs) {
    if (decoder.options.state.contains(input.name)) input.shape->front() = {capacity.pages + 1, ""};
  }
  return compile(with_feedback(std::exchange(decoder.model, {}), capacity.rows), decoder.options);
}

ModelRunner::ModelRunner(Decoder& decoder, const Capacity& capacity, std::shared_ptr<Device> device)
    : capacity_(capacity),
      has_long_rope_(decoder.short_context > 0),
      lane_(std::move(device)),
      sampler_(lane_, place_of(decoder), decoder.vocabulary, capacity.rows),
      alternatives_(lane_, place_of(decoder), decoder.vocabulary, capacity.rows),
      program_(compile_decoder(decoder, capacity)),
      target_(program_.target()),
      requests_(most_requests) {
  const std::int64_t most_tokens = padded(std::min(capacity.tokens, capacity.pages * capacity.page_size));
  if (is_remote()) undo_log_ = lane_.allocate(DType::u8, {most_tokens * decoder.undo_bytes_per_token});
  make_pages();
  for (Flight& flight : flights_)
    flight.results = lane_.allocate_staging(DType::u32, sampler_.results().shape());
}

ModelRunner::~ModelRunner() {
  try {
    lane_.synchronize();
  } catch (const DeviceError& error) {
    log_at(LogLevel::warning, "a language model's last step cannot be waited for: {}", error.what());
  }
}

void ModelRunner::make_pages() {
  pages_ = program_.new_state();
  Program::Impl::state_of(program_, pages_)->share_undo_log(undo_log_);
}

ModelRunner::Bucket ModelRunner::bucket_for(const Step& step) const {
  Bucket exact = {.rows = std::ssize(step)};
  for (const Chunk& chunk : step) {
    exact.tokens += chunk.end - chunk.begin;
    exact.pages = std::max(exact.pages, divide_up(chunk.end, capacity_.page_size));
  }
  // The host has no graph to capture, and would pay for the padding.
  if (!is_remote()) return exact;
  // The head's time follows its rows only once they are many.
  const bool has_fine_rows = exact.tokens == exact.rows || exact.rows > 128;
  return {padded(exact.tokens), has_fine_rows ? padded(exact.rows) : power_of_two(exact.rows),
          power_of_two(std::max(exact.pages, least_table_pages))};
}

StagedRequest& ModelRunner::request_for(const Bucket& bucket) {
  if (StagedRequest* known = requests_.find(bucket)) return *known;
  std::int64_t bytes = 0;
  requests_.for_each([&](const StagedRequest& request) { bytes += request.bytes(); });
  // The newest may still be running.
  while (bytes > capacity_.prepared_bytes && requests_.size() > 1) bytes -= requests_.take_oldest().bytes();
  // The table's last row is that of the padding.
  std::vector<StagedRequest::Field> fields = {{"fed", DType::i32, {bucket.tokens}},
                                              {"positions", DType::i32, {bucket.tokens}},
                                              {"sequences", DType::i32, {bucket.tokens}},
                                              {"logit_rows", DType::i32, {bucket.rows}},
                                              {"block_table", DType::i32, {bucket.rows + 1, bucket.pages}}};
  if (has_long_rope_) fields.push_back({"long_rope", DType::i32, {bucket.tokens}});
  Inputs resident = {{"previous", sampler_.tokens()}};
  if (adapter_weights_.defined()) {
    fields.push_back({"adapters", DType::i32, {bucket.tokens}});
    resident["adapter_weights"] = adapter_weights_;
  }
  const std::map<std::string, Tensor> out = {{"logits", sampler_.logits(bucket.rows)}};
  return requests_.emplace(bucket, lane_, program_, fields, resident, out, pages_);
}

void ModelRunner::submit(const Step& step) {
  INGOT_CHECK(submitted_ - read_ < std::ssize(flights_));
  const Bucket bucket = bucket_for(step);
  StagedRequest& request = request_for(bucket);
  const auto fed = request.stage("fed", 0);
  const auto positions = request.stage("positions", 0);
  const auto sequences = request.stage("sequences", static_cast<int>(bucket.rows));
  const auto logit_rows = request.stage("logit_rows", 0);
  const auto table = request.stage("block_table", spare_page);
  const auto adapters = adapter_weights_.defined() ? request.stage("adapters", 0) : std::span<int>();
  const auto long_rope = has_long_rope_ ? request.stage("long_rope", 0) : std::span<int>();
  int next = 0;
  for (int row = 0; row < std::ssize(step); ++row) {
    const Chunk& chunk = step[row];
    const Sequence& sequence = *chunk.sequence;
    for (std::int64_t position = chunk.begin; position < chunk.end; ++position, ++next) {
      fed[next] = chunk.fed_by ? *chunk.fed_by - static_cast<int>(capacity_.rows) : sequence.tokens[position];
      positions[next] = static_cast<int>(position);
      sequences[next] = row;
      if (!adapters.empty()) adapters[next] = sequence.adapter;
      if (sequence.has_long_rope) long_rope[next] = 1;
    }
    logit_rows[row] = next - 1;
    std::copy_n(sequence.pages.begin(), divide_up(chunk.end, capacity_.page_size),
                &table[row * bucket.pages]);
  }
  Flight& flight = flights_[submitted_++ % flights_.size()];
  flight.requests.push_back(request.submit());
  // On the host a fault is known at once, and leaves no logits to sample.
  if (!is_remote()) flight.requests.back().wait();
  flight.requests.push_back(sampler_.submit(step, bucket.rows));
  lane_.copy(sampler_.results(), flight.results);
  if (std::ranges::any_of(step, wants_alternatives))
    flight.requests.push_back(
        alternatives_.submit(sampler_.logits(bucket.rows), static_cast<int>((submitted_ - 1) % 2)));
  flight.arrival = lane_.mark();
}

ModelRunner::Results ModelRunner::read() {
  Flight& flight = flights_[read_++ % flights_.size()];
  Lane::wait_for(flight.arrival);
  for (const Event& request : flight.requests) request.wait();
  flight.requests.clear();
  const auto rows = static_cast<std::size_t>(capacity_.rows);
  return {{flight.results.data_as<Token>(), rows}, {flight.results.data_as<float>() + rows, rows}};
}

void ModelRunner::reset() {
  lane_.synchronize();
  for (Flight& flight : flights_) {
    for (const Event& request : std::exchange(flight.requests, {})) {
      try {
        request.wait();
      } catch (const InputError& error) {  // Unless it is raised here, a later step raises it.
        log_at(LogLevel::debug, "a step is dropped: {}", error.what());
      }
    }
  }
  read_ = submitted_;
  requests_.clear();
  pages_->reset();
}

void ModelRunner::update(const AdapterUpdate& update) {
  const auto write = [&](std::int64_t slot, const Tensor& row) {
    lane_.copy(row, adapter_weights_.strided(row.shape(), {1}, slot * row.elements()));
    lane_.synchronize();
  };
  const Tensor& newest = update.rows.back();
  if (update.program) {
    // The old pages go first, as there may be no room for both.
    requests_.clear();
    pages_ = std::nullopt;
    program_ = *update.program;
    make_pages();
    const ValueInfo& table = *std::ranges::find(program_.inputs(), "adapter_weights", &ValueInfo::name);
    adapter_weights_ = lane_.allocate(newest.dtype(), {*table.shape->front().size, newest.elements()});
    const Tensor zeros = Tensor::zeros(newest.dtype(), newest.shape());
    for (std::int64_t slot = 0; slot < adapter_weights_.shape()[0]; ++slot)
      write(slot, slot > 0 && slot < std::ssize(update.rows) ? update.rows[slot - 1] : zeros);
  }
  write(std::ssize(update.rows), newest);
}

}  // namespace ingot::llm
