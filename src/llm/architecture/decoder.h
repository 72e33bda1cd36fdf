#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ingot/model.h"
#include "ingot/options.h"

namespace ingot::llm {

struct DecoderSettings {
  /// None: as stored. A float type is that of the products and the pages on a GPU. The CPU computes in
  /// float32, unless the weights are codes. fp8, int8 and int4 quantize the weights.
  std::optional<Precision> precision;
  /// Whether the pages hold float8e4m3fn instead.
  bool has_fp8_pages = false;
  std::int64_t page_size = 16;
  /// 0: the model's.
  std::int64_t max_context = 0;
  bool on_gpu = false;
  /// For the target ref, which keeps to float32 beside codes too.
  bool is_exact = false;
  /// Room for this many LoRA adapters, of at most this rank.
  int adapter_slots = 0;
  int adapter_rank = 0;
  /// For int4: sequences of tokens for GPTQ, and the options whose target, device and threads run them.
  std::vector<std::vector<std::int64_t>> calibration;
  Options calibration_options;
  /// Called on this thread as layers are done, with "loading" or "calibrating".
  std::function<void(std::string_view stage, std::int64_t done, std::int64_t total)> progress;
};

/// Where one linear layer's LoRA lies in a slot: A [rank, inputs] and B [outputs, rank].
struct AdapterPlace {
  std::string module;
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  std::int64_t a_offset = 0;
  std::int64_t b_offset = 0;
};

struct DecoderSource;

struct Decoder {
  /// Inputs:
  ///  - tokens, positions, sequences int32 [tokens];
  ///  - block_table int32 [sequences, most_pages];
  ///  - logit_rows int32 [rows], the tokens whose logits are wanted;
  ///  - with adapter slots, adapters int32 [tokens], where 0 is none, and adapter_weights [1 + slots,
  ///    adapter_elements] of `dtype`. Its row 0 must be zeros, and `read_adapter` gives any other;
  ///  - with a `short_context`, long_rope int32 [tokens]: 1 for every token of a longer sequence, else 0;
  ///  - each layer's keys and values [pages, kv_heads, page_size, head_size] of `page_dtype`, which are the
  ///    keys of `options.state`.
  ///
  /// Outputs: logits float32 [rows, vocabulary], and then the new pages.
  Model model;
  /// What to compile it with, once a target is added.
  Options options;
  DType dtype = DType::f32;
  /// That of the queries, and of the pages unless those are fp8.
  DType attention_dtype = DType::f32;
  DType page_dtype = DType::f32;
  /// Whether products by codes may round their activations to int8.
  bool rounds_activations = false;
  std::int64_t vocabulary = 0;
  std::int64_t max_context = 0;
  /// 0, or the length past which LongRoPE changes the keys and values of all of a sequence's positions.
  std::int64_t short_context = 0;
  /// Of all layers, keys and values.
  std::int64_t bytes_per_page = 0;
  /// What a token adds to a step's undo log: the rows that it overwrites, and their numbers.
  std::int64_t undo_bytes_per_token = 0;
  /// What the target will hold.
  std::int64_t weight_bytes = 0;
  /// From generation_config.json, or else config.json.
  std::vector<std::int64_t> end_tokens;

  std::vector<AdapterPlace> adapter_places;
  std::int64_t adapter_rank = 0;
  std::int64_t adapter_elements = 0;
  /// The config and the weights, which share their memory with `model`'s and outlive it.
  std::shared_ptr<const DecoderSource> source;
};

/// From a folder with config.json and safetensors. Nothing in it is ever run.
Decoder build_decoder(const std::filesystem::path& folder, const DecoderSettings& settings);

/// The same decoder with the page size and the room for adapters that `settings` has. It shares the weights
/// and reads no file. Of `decoder.options`, all but the state is kept. It does not need `decoder.model`.
Decoder rebuild_decoder(const Decoder& decoder, const DecoderSettings& settings);

/// Writes the weights as they are run, in a folder that transformers loads. It does not need `decoder.model`.
void save_decoder(const Decoder& decoder, const std::filesystem::path& folder);

/// A PEFT LoRA folder as one row of `adapter_weights`: a host tensor [adapter_elements]. Copying it into a
/// row that no request is using compiles nothing. It does not need `decoder.model`.
Tensor read_adapter(const Decoder& decoder, const std::filesystem::path& folder);
/// The least `adapter_rank` that holds that folder's adapter.
int rank_of_adapter(const std::filesystem::path& folder);

}  // namespace ingot::llm
