#include "protection.h"

#include <fmt/core.h>

#include <algorithm>

#include "arrays.h"
#include "ingot/error.h"
#include "ingot/files.h"
#include "ingot/inspect.h"
#include "inputs.h"

namespace ingot::cli {
namespace {

namespace fs = std::filesystem;

bool may_be_dump(const fs::path& file) {
  constexpr std::string_view endings[] = {".txt", ".cu", ".cuh", ".cubin", ".hsaco", ".so"};
  return std::ranges::count(endings, file.extension().native()) > 0;
}

}  // namespace

UsedFiles::UsedFiles(const Arguments& arguments, const Model& model) : read_(model.data_files) {
  std::vector<ValueInfo> inputs = model.graph.inputs;
  for (const auto& [name, output] : state_of(model, arguments.options)) {
    if (std::ranges::count(inputs, name, &ValueInfo::name) == 0)
      inputs.push_back({.name = name, .is_optional = true});
  }
  read_.emplace_back(arguments.model);
  for (const std::string& setting : input_settings(arguments))
    add_arrays(split_setting(setting, inputs).second, inputs);
  for (const std::string& set : arguments.calibration) {
    for (const fs::path& part : parts_of_set(set, inputs)) add_arrays(part, inputs);
  }
  if (!arguments.export_file.empty()) {
    claim("--export", arguments.export_file);
    claim("--export", data_file_for(arguments.export_file));
  }
  if (!arguments.program_file.empty()) claim("-o", arguments.program_file);
  if (!arguments.report_file.empty()) claim("--report", arguments.report_file);
  if (!arguments.options.dump.empty()) claim_dumps(arguments.options.dump);
}

void UsedFiles::claim(std::string_view flag, const fs::path& file) {
  std::error_code absent;
  const fs::path real = fs::weakly_canonical(fs::absolute(destination_of(file), absent), absent);
  const auto is_same = [&](const fs::path& other) { return fs::equivalent(file, other, absent); };
  if (std::ranges::any_of(read_, is_same) || (!real.empty() && std::ranges::count(claimed_, real) > 0))
    throw OptionError(fmt::format("{} would replace '{}', which this command also uses: give another name",
                                  flag, file.string()));
  claimed_.push_back(real);
}

void UsedFiles::add_arrays(const fs::path& path, const std::vector<ValueInfo>& inputs) {
  std::ranges::copy(files_read(path, inputs), std::back_inserter(read_));
}

/// What a dump is named depends on the passes and kernels, so any file of those types may be replaced.
void UsedFiles::claim_dumps(const fs::path& folder) {
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    if (entry.is_directory(absent)) {
      if (!entry.is_symlink(absent) && entry.path().filename().native().starts_with("plan"))
        claim_dumps(entry);
    } else if (may_be_dump(entry)) {
      claim("--dump", entry);
    }
  }
}

}  // namespace ingot::cli
