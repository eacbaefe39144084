#include "base/disk_cache.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>

namespace kiln::test {
namespace {

namespace fs = std::filesystem;

class Disk : public testing::Test {
 protected:
  void TearDown() override {
    std::error_code ignored;
    fs::permissions(folder, fs::perms::owner_all, ignored);
    fs::remove_all(folder);
  }

  std::vector<fs::path> files() const { return {fs::directory_iterator(folder), fs::directory_iterator()}; }
  int64_t bytes() const {
    int64_t total = 0;
    for (const fs::path& file : files()) total += static_cast<int64_t>(fs::file_size(file));
    return total;
  }

  const fs::path folder = fs::temp_directory_path() / ("kiln-cache-test-" + std::to_string(getpid()));
  const DiskCache cache{folder, 1 << 20};
};

TEST_F(Disk, KeepsAnyBytesForTheNextProcess) {
  const std::string value("\0\n\xff binary", 10);
  EXPECT_EQ(cache.get("key"), std::nullopt);
  cache.put("key", "stale");
  cache.put("key", value);
  cache.put("empty", "");
  EXPECT_EQ(DiskCache(folder, 1 << 20).get("key"), value);
  EXPECT_EQ(cache.get("empty"), "");
  EXPECT_EQ(cache.get("ke"), std::nullopt);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
}

TEST_F(Disk, StaysUnderItsLimitAndDropsWhatWasUsedLongestAgo) {
  fs::create_directories(folder);
  std::ofstream(folder / "notes.txt") << "the user's own";
  const std::string value(30'000, 'v');
  for (int i = 0; i < 100; ++i) {
    // Makes each entry older than the next, whatever the file system's clock.
    for (const fs::path& file : files()) fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
    cache.put(std::to_string(i), value);
    ASSERT_EQ(cache.get("0"), value);
    ASSERT_LE(bytes(), 1 << 20);
  }
  EXPECT_EQ(cache.get("1"), std::nullopt);
  EXPECT_EQ(cache.get("80"), value);
  EXPECT_TRUE(fs::exists(folder / "notes.txt"));
}

TEST_F(Disk, ADamagedEntryIsAMiss) {
  cache.put("key", "value");
  const fs::path entry = files().at(0);
  for (uintmax_t size = fs::file_size(entry), place = 0; place < size; ++place) {
    std::fstream(entry, std::ios::in | std::ios::out).seekp(static_cast<std::streamoff>(place)).put('?');
    EXPECT_EQ(cache.get("key"), std::nullopt) << "byte " << place << " is changed";
    cache.put("key", "value");
    fs::resize_file(entry, place);
    EXPECT_EQ(cache.get("key"), std::nullopt) << "cut to " << place << " bytes";
    cache.put("key", "value");
    EXPECT_EQ(cache.get("key"), "value");
  }
}

TEST_F(Disk, ProcessesSeeWholeEntriesOnly) {
  const auto value_of = [](char letter) { return std::string(50'000 + letter, letter); };
  cache.put("shared", value_of('a'));
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    if (fork() != 0) continue;
    for (int i = 0; i < 100; ++i) {
      cache.put("shared", value_of(letter));
      const std::optional<std::string> seen = cache.get("shared");
      if (!seen || seen != value_of(seen->front())) _exit(1);
    }
    _exit(0);
  }
  for (int status = 0; wait(&status) > 0;) EXPECT_EQ(status, 0);
  EXPECT_EQ(files().size(), 1);
}

TEST_F(Disk, AReadOnlyFolderStillServes) {
  cache.put("old", "value");
  fs::permissions(folder, fs::perms(0555));
  if (fork() == 0) {
    constexpr uid_t nobody = 65534;
    if (geteuid() == 0 && setuid(nobody) != 0) _exit(2);  // Permissions don't hold for root.
    cache.put("new", "value");
    _exit(cache.get("old") == "value" && !cache.get("new") ? 0 : 1);
  }
  int status = -1;
  wait(&status);
  EXPECT_EQ(status, 0);
}

TEST_F(Disk, AFolderThatCannotBeIsNoError) {
  cache.put("key", "value");
  for (const fs::path& impossible : {files().at(0) / "below a file", fs::path()}) {
    const DiskCache nowhere(impossible, 1 << 20);
    nowhere.put("key", "value");
    EXPECT_EQ(nowhere.get("key"), std::nullopt);
  }
}

}  // namespace
}  // namespace kiln::test
