#include "model/onnx_file.h"

#include <protozero/exception.hpp>

#include "base/check.h"
#include "base/files.h"
#include "model/onnx_graph.h"

namespace ingot {
namespace {

/// Says what a file is, if it starts like one of those that get mistaken for ONNX models.
const char* mistaken_format(std::string_view contents) {
  if (contents.empty()) return "it is empty";
  if (contents.starts_with("version https://git-lfs")) {
    return "it is a Git LFS pointer, not the model; fetch the model with `git lfs pull`";
  }
  if (contents.starts_with("PK\x03\x04")) {
    return "it is a zip archive, such as a PyTorch checkpoint; export the model with torch.onnx.export";
  }
  const auto byte = [&](std::size_t i) {
    return i < contents.size() ? static_cast<unsigned char>(contents[i]) : 0;
  };
  if (byte(0) == 0x80 && byte(1) >= 2 && byte(1) <= 5) {
    return "it is a Python pickle, such as a PyTorch checkpoint; export the model with torch.onnx.export";
  }
  // An .mxr is MessagePack: an array of chunks, or in early releases a map, that soon names its version.
  if (byte(0) >= 0x80 && contents.substr(0, 256).find("migraphx_version") != std::string_view::npos) {
    return "it is a program compiled by MIGraphX (.mxr); use the ONNX model that it was compiled from";
  }
  if (contents.starts_with("INGOTPRG")) return "it is a saved Ingot program, which is loaded, not compiled";
  if (contents.starts_with("GGUF")) return "it is a GGUF file";
  if (contents.starts_with("\x1f\x8b")) return "it is compressed with gzip; unpack it first";
  if (contents.size() > 10 && contents.substr(5, 5) == std::string_view("\0\0\0{\"", 5)) {
    return "it is a safetensors file, which holds weights but no graph";
  }
  const std::size_t first = contents.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  if (first != std::string_view::npos && contents[first] == '<') {
    return "it is an HTML or XML page, such as a failed download leaves";
  }
  return nullptr;
}

Model parse(std::span<const std::byte> bytes, TensorReader tensors, const std::string& source) {
  const std::string_view contents(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const std::string subject = source.empty() ? "the model" : text("'{}'", source);
  const auto explain = [&](const char* cause) {
    const char* format = mistaken_format(contents);
    return text("cannot read {} as ONNX: {}", subject, format != nullptr ? format : cause);
  };
  try {
    Model model = decode_model(contents, tensors);
    model.source = source;
    model.data_files.assign(tensors.data_files().begin(), tensors.data_files().end());
    return model;
  } catch (const protozero::end_of_buffer_exception&) {
    throw ModelError(
        explain(text("it is truncated or damaged: a field runs past its {} bytes", bytes.size()).c_str()));
  } catch (const protozero::exception&) {
    throw ModelError(explain("it is damaged, or is not an ONNX model"));
  } catch (const UnsupportedError& error) {
    throw UnsupportedError(explain(error.what()));
  } catch (const ModelError& error) {
    throw ModelError(explain(error.what()));
  } catch (const FileError& error) {
    fail<FileError>("cannot load {}: {}", subject, error.what());
  }
}

}  // namespace

Model read_onnx(const std::filesystem::path& file, Spool* spool) {
  InputFile input(file);
  return parse(input.map(), TensorReader(&input, DataFolder::of_file(file), spool), file.string());
}

Model read_onnx(const std::filesystem::path& file) { return read_onnx(file, nullptr); }

Tensor map_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<InputFile>(path);
  return {DType::u8, {file->size()}, {}, const_cast<std::byte*>(file->map().data()), file};
}

NamedTensor read_tensor_file(const std::filesystem::path& file,
                             std::vector<std::filesystem::path>* data_files) try {
  InputFile input(file);
  const std::span<const std::byte> bytes = input.map();
  TensorReader reader(&input, DataFolder::of_file(file));
  NamedTensor named = reader.read({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  if (data_files != nullptr)
    data_files->insert(data_files->end(), reader.data_files().begin(), reader.data_files().end());
  if (!named.tensor.defined()) fail<ModelError>("it holds strings or complex numbers");
  return named;
} catch (const protozero::exception&) {
  fail<FileError>("cannot read '{}' as an ONNX tensor: it is damaged, or is something else", file);
} catch (const ModelError& error) {
  fail<FileError>("cannot read '{}' as an ONNX tensor: {}", file, error.what());
}

Model parse_onnx(std::span<const std::byte> bytes, const std::filesystem::path& data_folder) {
  return parse(bytes, TensorReader(nullptr, DataFolder::given(data_folder)), "");
}

}  // namespace ingot
