#include "ingot/llm.h"

#include <fmt/core.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>

#include "binding.h"
#include "inbox.h"

namespace ingot::python {
namespace {

/// Leaves `value` as it is if the keyword is absent or None.
template <class T>
void read(const nb::dict& keywords, const char* name, T& value, const char* expected) {
  const nb::object given = keywords.attr("get")(name);
  if (!given.is_none() && !nb::try_cast(given, value))
    throw OptionError(fmt::format("{} is {}, but must be {}", name, nb::repr(given).c_str(), expected));
}

void open_llm(Held<LLM>* self, const std::filesystem::path& folder, const nb::dict& keywords) {
  const Options general = read_options(keywords);
  LLMOptions options = {.target = general.target,
                        .device = general.device,
                        .threads = general.threads,
                        .memory_limit = general.memory_limit};
  if (!keywords.attr("get")("precision").is_none()) options.precision = general.precision;
  read(keywords, "max_context", options.max_context, "an integer");
  std::optional<std::string> kv_cache;
  read(keywords, "kv_cache", kv_cache, "fp8, or left out");
  if (kv_cache) options.kv_cache = parse_kv_cache(*kv_cache);
  read(keywords, "samples", options.calibration, "a list of texts, or of lists of tokens");
  const nb::object progress = keywords["progress"];
  options.progress = [&progress](std::string_view stage, std::int64_t done, std::int64_t total) {
    const Locked locked;
    progress(to_str(stage), fmt::format("{} of {}", done, total));
  };
  const Unlocked unlocked;
  new (self) Held(LLM(folder, options));
}

Sampling read_sampling(const nb::dict& keywords) {
  Sampling sampling;
  read(keywords, "max_tokens", sampling.max_tokens, "an integer");
  read(keywords, "repetition_penalty", sampling.repetition_penalty, "a number");
  read(keywords, "presence_penalty", sampling.presence_penalty, "a number");
  read(keywords, "frequency_penalty", sampling.frequency_penalty, "a number");
  read(keywords, "is_constrained", sampling.is_constrained, "True or False");
  read(keywords, "temperature", sampling.temperature, "a number");
  read(keywords, "top_k", sampling.top_k, "an integer");
  read(keywords, "top_p", sampling.top_p, "a number");
  read(keywords, "min_p", sampling.min_p, "a number");
  read(keywords, "seed", sampling.seed, "an integer from 0 to 2**64 - 1");
  read(keywords, "ignore_eos", sampling.ignore_eos, "True or False");
  read(keywords, "top_logprobs", sampling.top_logprobs, "an integer");
  read(keywords, "adapter", sampling.adapter, "a name");
  return sampling;
}

Held<Generation> start(const Held<LLM>& self, const nb::list& given, const nb::dict& keywords) {
  const Sampling sampling = read_sampling(keywords);
  std::vector<Tokens> prompts(given.size());
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    if (!nb::try_cast(given[i], prompts[i]))
      throw InputError(
          fmt::format("the tokens of prompt {} must be integers from 0 to {}", i, self->vocabulary() - 1));
  }
  const Unlocked unlocked;
  return Held(self->start(std::move(prompts), sampling));
}

/// None while the completion goes on.
nb::object reason_of(const Completion& piece) {
  constexpr std::array reasons = {"", "stop", "length", "cancelled"};
  const auto reason = static_cast<std::size_t>(piece.finish_reason);
  return reason == 0 ? nb::none() : nb::object(nb::str(reasons[reason]));
}

nb::list read_news(const Held<Generation>& self) {
  std::vector<Completion> pieces;
  {
    const Unlocked unlocked;
    pieces = self->read();
  }
  nb::list news;
  for (const Completion& piece : pieces)
    news.append(nb::make_tuple(piece.prompt, piece.tokens, piece.logprobs, reason_of(piece)));
  return news;
}

nb::list poll_news(const Held<Generation>& self) {
  nb::list news;
  for (const Completion& piece : self->poll())
    news.append(
        nb::make_tuple(piece.prompt, piece.tokens, piece.logprobs, reason_of(piece), piece.top_logprobs));
  return news;
}

void warmup(const Held<LLM>& self, const nb::list& settings) {
  std::vector<Sampling> samplings;
  for (const nb::handle keywords : settings) samplings.push_back(read_sampling(nb::cast<nb::dict>(keywords)));
  const Unlocked unlocked;
  self->warmup(samplings);
}

void allow(const Held<Generation>& self, std::size_t prompt, const nb::bytes& mask) {
  std::vector<std::uint32_t> words(mask.size() / sizeof(std::uint32_t));
  std::memcpy(words.data(), mask.data(), words.size() * sizeof(std::uint32_t));
  self->allow(prompt, words);
}

}  // namespace

void bind_llm(nb::module_& module) {
  nb::class_<Held<Generation>>(module, "Generation")
      .def("read", read_news)
      .def("poll", poll_news)
      .def("allow", allow)
      .def("cancel", [](const Held<Generation>& self, std::size_t prompt) { self->cancel(prompt); });
  nb::class_<Held<LLM>>(module, "LLM")
      .def("__init__", open_llm)
      .def_prop_ro("target", [](const Held<LLM>& self) { return self->target(); })
      .def_prop_ro("vocabulary", [](const Held<LLM>& self) { return self->vocabulary(); })
      .def_prop_ro("max_context", [](const Held<LLM>& self) { return self->max_context(); })
      .def_prop_ro("end_tokens", [](const Held<LLM>& self) { return self->end_tokens(); })
      .def("start", start)
      .def("warmup", warmup)
      .def("ring",
           [](const Held<LLM>& self, const InboxHandle& handle) {
             self->on_news([inbox = handle.inbox] { inbox->ring(); });
           })
      .def(
          "save", [](const Held<LLM>& self, const std::filesystem::path& folder) { self->save(folder); },
          nb::call_guard<Unlocked>())
      .def(
          "add_adapter",
          [](const Held<LLM>& self, const std::string& name, const std::filesystem::path& folder) {
            self->add_adapter(name, folder);
          },
          nb::call_guard<Unlocked>())
      .def("stats", [](const Held<LLM>& self) { return self->stats(); }, nb::call_guard<Unlocked>());
  Py_AtExit(stop_all_llms);
}

}  // namespace ingot::python
