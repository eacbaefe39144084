#include "files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "errors.hpp"

namespace kiln::onnx {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_read(const fs::path& path, int code) {
  throw Error(code == ENOMEM ? Error::Kind::out_of_memory : Error::Kind::invalid,
              fmt::format("cannot read {:?}: {}", path.string(), std::generic_category().message(code)));
}

fs::path resolve(const fs::path& path) {
  std::error_code error;
  fs::path resolved = fs::canonical(path, error);
  if (error) fail_to_read(path, error.value());
  return resolved;
}

bool contains(const fs::path& folder, const fs::path& file) {
  return std::mismatch(folder.begin(), folder.end(), file.begin(), file.end()).first == folder.end();
}

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status {};
  if (file.number < 0 || fstat(file.number, &status) != 0) fail_to_read(path, errno);
  if (!S_ISREG(status.st_mode)) invalid("cannot read {:?}: it is not a regular file", path.string());
  if (status.st_size == 0) return;
  void* address = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (address == MAP_FAILED) fail_to_read(path, errno);
  bytes_ = {static_cast<const char*>(address), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::move_out(std::string_view part, char* destination) const {
  constexpr size_t chunk_size = size_t{2} << 20;  // A multiple of every page size.
  for (size_t done = 0; done < part.size(); done += chunk_size) {
    const std::string_view chunk = part.substr(done, chunk_size);
    std::memcpy(destination + done, chunk.data(), chunk.size());
    // Only whole chunks go: a run of small tensors would otherwise fault the same pages in again and again.
    const size_t start = chunk.data() - bytes_.data();
    const size_t first = start / chunk_size * chunk_size;
    const size_t last = (start + chunk.size()) / chunk_size * chunk_size;
    if (last > first) madvise(const_cast<char*>(bytes_.data()) + first, last - first, MADV_DONTNEED);
  }
}

ModelFiles::ModelFiles(const fs::path& path) : model_(path), path_(path.has_parent_path() ? path : "." / path) {}

const MappedFile& ModelFiles::external(const std::string& location) {
  const fs::path relative = fs::path(location).lexically_normal();
  if (location.empty() || location.find('\0') != std::string::npos)
    invalid("the location of its external data, {:?}, is not a file name", location);
  if (relative.is_absolute() || *relative.begin() == "..")
    invalid("its external data, {:?}, is outside the model's folder", location);
  // In a download cache, the model and its data are both links into one folder of blobs. That is the model's too.
  const fs::path file = resolve(path_.parent_path() / relative);
  if (!contains(resolve(path_.parent_path()), file) && !contains(resolve(path_).parent_path(), file))
    invalid("its external data, {:?}, links to {:?}, outside the model's folder", location, file.string());
  const std::scoped_lock lock(mutex_);
  return external_.try_emplace(file, file).first->second;
}

}  // namespace kiln::onnx
