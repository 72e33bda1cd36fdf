#include "report.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "output.h"

namespace ingot::cli {
namespace {

using Steps = std::vector<StepProfile>;

constexpr std::string_view head = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ink: #1d2430; --soft: #5b6575; --line: #d8dde5; --time: #d9822b; --floor: #2f6fb3 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #a2acbb; --line: #394150; --floor: #6aa7e8 } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); max-width: 1100px; margin: 2rem auto; padding: 0 1rem }
h1, dd, td.words { overflow-wrap: anywhere }
h2 { margin-top: 2.5rem }
p, dt, th, small { color: var(--soft) }
a { color: var(--floor) }
nav a { margin-right: 1rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.5rem }
dd { margin: 0 }
.pane { overflow: auto; max-height: 75vh; border: 1px solid var(--line); border-radius: 6px }
table { border-collapse: collapse; width: 100%; min-width: 640px; font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: Canvas; z-index: 1; font-weight: 500 }
th, td { padding: .3rem .6rem; text-align: right; border-bottom: 1px solid var(--line); white-space: nowrap }
.words { text-align: left; white-space: normal }
tr:target { background: #d9822b33 }
tr { scroll-margin-top: 3rem }
.bar { width: 200px; min-width: 120px }
.bar div { height: 7px; margin: 1px 0; background: var(--time) }
.bar div + div { background: var(--floor) }
svg { display: block; font-size: 12px }
svg text { fill: var(--ink) }
svg path { fill: none; stroke: var(--soft) }
svg rect { fill: var(--time) }
svg .box { stroke: var(--soft) }
#memory-chart { width: 100% }
#memory-chart rect { fill: var(--floor) }
</style>
)";

std::string escaped(const std::string& words) {
  std::string safe;
  for (const char letter : without_controls(words)) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return safe;
}

/// Cuts between the characters of UTF-8.
std::string shortened(const std::string& words, std::size_t most_bytes) {
  if (words.size() <= most_bytes) return words;
  while (most_bytes > 0 && (words[most_bytes] & 0xc0) == 0x80) --most_bytes;
  return words.substr(0, most_bytes) + "…";
}

std::string in_units(std::int64_t bytes) {
  const auto count = static_cast<double>(bytes);
  return bytes < (1 << 20) ? fmt::format("{:.1f} KiB", count / (1 << 10))
                           : fmt::format("{:.1f} MiB", count / (1 << 20));
}

std::string bar(double value, double longest) {
  return fmt::format(R"(<div style="width:{:.1f}%"></div>)", 100 * std::min(1.0, ratio(value, longest)));
}

std::string summary(const Session& session, const Inputs& request, const Latency& latency,
                    const Steps& steps) {
  std::vector<std::string> inputs;
  for (const auto& [name, tensor] : flatten({request.begin(), request.end()}))
    inputs.push_back(fmt::format("{}: {}", name, to_string(tensor)));
  const StepProfile total = sum_of(steps);
  const std::pair<const char*, std::string> facts[] = {
      {"Latency", fmt::format("{:.4f} ms, the median of {} runs from {:.4f} to {:.4f}", latency.median,
                              latency.runs, latency.fastest, latency.slowest)},
      {"Steps", fmt::format("{}, which take {:.4f} ms when timed alone, against a floor of {:.4f}",
                            steps.size(), total.milliseconds, total.floor_milliseconds)},
      {"Target", fmt::format("{} in {}, on {}", session.program.target(),
                             to_string(session.options.precision), session.device)},
      {"Inputs", joined(inputs, "; ")},
      {"Compiling", fmt::format("{:.2f} s", session.compile_seconds)}};
  std::string html = "<dl>\n";
  for (const auto& [term, fact] : facts) html += fmt::format("<dt>{}</dt><dd>{}</dd>\n", term, escaped(fact));
  return html + "</dl>\n";
}

std::string step_table(const Steps& steps) {
  std::vector<std::size_t> order(steps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) { return steps[i].milliseconds; });
  double longest = 0;
  for (const StepProfile& step : steps)
    longest = std::max({longest, step.milliseconds, step.floor_milliseconds});
  const double total = sum_of(steps).milliseconds;
  std::string html = R"(<h2 id="steps">Steps</h2>
<p>Slowest first. The upper bar is the time. The lower is the floor: the least arithmetic or memory traffic that
the step needs, at the device's peak rate. A step whose data stays in the cache can beat it.</p>
<div class="pane"><table>
<tr><th>Step<th class="words">Nodes and kernel<th>ms<th>Floor ms<th>Times floor<th>Share<th>
)";
  for (const std::size_t i : order) {
    const StepProfile& step = steps[i];
    html += fmt::format(R"(<tr id="step-{0}"><td>{0}<td class="words">{1}<br><small>{2}</small>)", i,
                        escaped(step.name), escaped(step.kernel));
    html += fmt::format("<td>{:.4f}<td>{:.4f}<td>{}<td>{:.1f}%<td class=\"bar\">{}{}\n", step.milliseconds,
                        step.floor_milliseconds,
                        step.floor_milliseconds > 0
                            ? fmt::format("{:.1f}", step.milliseconds / step.floor_milliseconds)
                            : "-",
                        100 * ratio(step.milliseconds, total), bar(step.milliseconds, longest),
                        bar(step.floor_milliseconds, longest));
  }
  return html + "</table></div>\n";
}

/// A row for each step, with an arc from each step that it reads.
std::string graph_drawing(const Steps& steps) {
  constexpr int row = 52;
  constexpr int box_height = 38;
  constexpr int left = 150;
  constexpr int box_width = 900;
  constexpr std::size_t most_letters = 120;
  double slowest = 0;
  for (const StepProfile& step : steps) slowest = std::max(slowest, step.milliseconds);
  std::string html = fmt::format(R"(<h2 id="graph">Fused graph</h2>
<p>Each box is one step, in the order in which they run, and is darker the longer it takes. A line joins it to
each earlier step whose result it reads.</p>
<div class="pane"><svg width="{}" height="{}" role="img" aria-label="The steps and their dataflow">
)",
                                 left + box_width + 10, row * steps.size() + 14);
  for (int i = 0; i < std::ssize(steps); ++i) {
    const StepProfile& step = steps[i];
    const int top = 14 + i * row;
    for (const int source : step.sources) {
      const int span = i - source;
      const double reach = std::min(left * 1.25, 30 * std::log2(std::max(span, 2)));
      html += span == 1 ? fmt::format(R"(<path d="M{} {}v{}"/>)", left + 30, top, box_height - row)
                        : fmt::format(R"(<path d="M{0} {1}c-{2:.0f} 0 -{2:.0f} {3} 0 {3}"/>)", left,
                                      top + box_height / 2 - 4, reach, 8 - span * row);
    }
    html += fmt::format(
        R"(<a href="#step-{0}"><rect class="box" x="{1}" y="{2}" width="{3}" height="{4}" rx="5" )"
        R"(fill-opacity="{5:.2f}"/><text x="{6}" y="{7}" font-weight="600">{0}. {8}</text>)"
        R"(<text x="{6}" y="{9}">{10:.4f} ms, {11}</text></a>)"
        "\n",
        i, left, top, box_width, box_height, 0.04 + 0.5 * ratio(step.milliseconds, slowest), left + 10,
        top + 16, escaped(shortened(step.name, most_letters)), top + 31, step.milliseconds,
        escaped(shortened(step.kernel, most_letters)));
  }
  return html + "</svg></div>\n";
}

std::string memory_chart(const Session& session, const Steps& steps) {
  constexpr double width = 1000;
  constexpr double height = 160;
  std::int64_t most = 0;
  for (const StepProfile& step : steps) most = std::max(most, step.live_bytes);
  std::string html =
      fmt::format(R"(<h2 id="memory">Memory</h2>
<p>A request takes {} of scratch memory, besides weights, inputs and outputs. The bars show how much of it holds
live values during each step, from the first to the last. The tallest is {}.</p>
<svg id="memory-chart" viewBox="0 0 {} {}" role="img" aria-label="Live memory by step">
)",
                  in_units(session.program.stats().at("scratch_bytes")), in_units(most), width, height + 1);
  const double pitch = ratio(width, static_cast<double>(steps.size()));
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const double tall = height * ratio(static_cast<double>(steps[i].live_bytes), static_cast<double>(most));
    html += fmt::format(
        R"(<rect x="{:.2f}" y="{:.1f}" width="{:.2f}" height="{:.1f}"><title>{}. {}: {}</title></rect>)"
        "\n",
        pitch * static_cast<double>(i), height - tall, 0.85 * pitch, tall, i, escaped(steps[i].name),
        in_units(steps[i].live_bytes));
  }
  return html + fmt::format("<path d=\"M0 {}h{}\"/></svg>\n", height, width);
}

std::string layer_table(const std::vector<LayerReport>& layers) {
  std::string html = "<h2 id=\"quantization\">Quantization</h2>\n";
  if (layers.empty())
    return html +
           "<p>Nothing was calibrated in this run. With --calibration, each layer's error shows here.</p>\n";
  html += R"(<p>The relative error that rounding a layer's own operands is estimated to add to its output.</p>
<div class="pane"><table>
<tr><th class="words">Layer<th class="words">Operator<th class="words">Precision<th>Error<th>
)";
  const double worst = std::ranges::max(layers, {}, &LayerReport::error).error;
  for (const LayerReport& layer : layers) {
    html +=
        fmt::format(R"(<tr><td class="words">{}<td class="words">{}<td class="words">{} <small>{}</small>)"
                    "<td>{:.2e}<td class=\"bar\">{}\n",
                    escaped(layer.name), escaped(layer.op_type), layer.precision, escaped(layer.reason),
                    layer.error, bar(layer.error, worst));
  }
  return html + "</table></div>\n";
}

}  // namespace

StepProfile sum_of(const Steps& steps) {
  StepProfile total;
  for (const StepProfile& step : steps) {
    total.milliseconds += step.milliseconds;
    total.floor_milliseconds += step.floor_milliseconds;
  }
  return total;
}

std::string report_page(const std::string& model, const Session& session, const Inputs& request,
                        const Latency& latency, const Steps& steps) {
  return fmt::format(R"({0}<title>{1}: Ingot's report</title>
<h1>{1}</h1>
<nav><a href="#steps">Steps</a><a href="#graph">Fused graph</a><a href="#memory">Memory</a><a href="#quantization">Quantization</a></nav>
{2}{3}{4}{5}{6}</html>
)",
                     head, escaped(std::filesystem::path(model).filename()),
                     summary(session, request, latency, steps), step_table(steps), graph_drawing(steps),
                     memory_chart(session, steps), layer_table(session.layers));
}

}  // namespace ingot::cli
