#include "base/disk_cache.hpp"

#include <algorithm>
#include <fstream>
#include <random>
#include <sstream>
#include <vector>

#include "base/errors.hpp"
#include "base/settings.hpp"

namespace kiln {
namespace {

namespace fs = std::filesystem;

/// Only files named so are ever deleted, since the folder may hold the user's own.
constexpr std::string_view extension = ".kiln-cache";

/// The whole key is stored, so that two with one hash can't be confused.
std::string header(std::string_view key, std::string_view value) {
  return text("{:016x} {:016x}\n{}", key.size(), stable_hash(value), key);
}

}  // namespace

uint64_t stable_hash(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a.
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

fs::path DiskCache::path_of(std::string_view key) const {
  return folder_ / text("{:016x}{}", stable_hash(key), extension);
}

std::optional<std::string> DiskCache::get(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = path_of(key);
  std::ostringstream contents;
  if (!(contents << std::ifstream(path, std::ios::binary).rdbuf())) return std::nullopt;
  const std::string_view entry = contents.view();
  const std::string_view value = entry.substr(std::min(entry.size(), header(key, "").size()));
  if (!entry.starts_with(header(key, value))) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return std::string(value);
}

void DiskCache::put(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  std::error_code error;
  // Entries are code that will be run, so nobody else may write them.
  if (fs::create_directories(folder_, error)) fs::permissions(folder_, fs::perms::owner_all, error);
  std::random_device random;
  const fs::path draft = folder_ / text("draft-{:08x}{:08x}{}", random(), random(), extension);
  std::ofstream file(draft, std::ios::binary);
  file << header(key, value) << value;
  file.close();
  if (file) fs::rename(draft, path_of(key), error);
  if (!file || error) fs::remove(draft, error);
  if ((room_ -= std::ssize(key) + std::ssize(value)) < 0) trim();
}

void DiskCache::trim() const {
  std::vector<std::tuple<fs::file_time_type, int64_t, fs::path>> entries;
  std::error_code error, gone;
  for (fs::directory_iterator file(folder_, error); !error && file != fs::directory_iterator(); file.increment(error))
    if (const auto bytes = file->file_size(gone); !gone && file->path().extension() == extension)
      entries.emplace_back(file->last_write_time(gone), bytes, file->path());
  std::ranges::sort(entries, std::greater());
  const int64_t room = room_ = budget_ / 16;
  int64_t total = 0;
  for (const auto& [used, bytes, path] : entries)
    if ((total += bytes) > budget_ - room) fs::remove(path, gone);
}

const DiskCache& disk_cache() {
  static const auto* const cache = new DiskCache(settings().cache_folder, settings().cache_bytes);
  return *cache;
}

}  // namespace kiln
