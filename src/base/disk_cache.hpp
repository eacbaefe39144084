#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace kiln {

/// The same in every build, unlike std::hash.
uint64_t stable_hash(std::string_view bytes);

/// Values that outlive the process, and that any number of processes may share. It never fails: an entry that is
/// missing or damaged is a miss, and one that can't be written is dropped.
class DiskCache {
 public:
  /// With no folder it keeps nothing. Past the budget, the entries used longest ago go.
  DiskCache(std::filesystem::path folder, int64_t budget) : folder_(std::move(folder)), budget_(budget) {}

  std::optional<std::string> get(std::string_view key) const;
  void put(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path path_of(std::string_view key) const;
  void trim() const;

  std::filesystem::path folder_;
  int64_t budget_;
  mutable std::atomic<int64_t> room_ = 0;  ///< What may be written before the folder is measured again.
};

/// The one in KILN_CACHE_DIR.
const DiskCache& disk_cache();

}  // namespace kiln
