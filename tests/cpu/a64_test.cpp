// The AArch64 encoder against a disassembler. It runs on any host.
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/errors.hpp"
#include "cpu/a64/encoding.hpp"

namespace kiln::cpu::a64 {
namespace {

class Encoding : public testing::Test {
 protected:
  /// The registers d, n and m are 3, 14 and 29, as far as the text has them.
  void expect(std::optional<Word> word, const std::string& line) {
    ASSERT_TRUE(word) << line;
    const auto field = [&](int number) {
      const auto has = [&](char bank) { return line.find(text("{}{}", bank, number)) != std::string::npos; };
      return std::ranges::any_of(std::string_view("bhsdqvx"), has) ? number : 0;
    };
    words_.push_back(with_registers(word.value_or(0), field(3), field(14), field(29)));
    lines_.push_back(line);
  }
  void expect_in_both_widths(Word word, std::string_view name, int arguments) {
    const std::string_view form = arguments == 1 ? "{0} v3.{1}, v14.{1}" : "{0} v3.{1}, v14.{1}, v29.{1}";
    expect(word, text(form, name, "4s"));
    expect(word | wide, text(form, name, "2d"));
  }

  void TearDown() override {
    const std::string path = text("{}kiln-a64-{}", testing::TempDir(), getpid());
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<char*>(words_.data()), 4 * std::ssize(words_));
    FILE* listing =
        popen(text("aarch64-linux-gnu-objdump -D -b binary -m aarch64  --no-show-raw-insn '{}'", path).c_str(), "r");
    std::vector<std::string> lines;
    for (char buffer[200]; std::fgets(buffer, sizeof buffer, listing);) {
      const char* start = std::strstr(buffer, ":\t");
      if (!start) continue;
      std::istringstream words(start + 1);
      std::string& line = lines.emplace_back();
      for (std::string word; words >> word && word != "//";) line += (line.empty() ? "" : " ") + word;
    }
    const int status = pclose(listing);
    std::filesystem::remove(path);
    if (WEXITSTATUS(status) == 127) GTEST_SKIP() << "needs binutils for AArch64";
    ASSERT_EQ(lines.size(), lines_.size());
    for (size_t i = 0; i < lines.size(); ++i) EXPECT_EQ(lines[i], lines_[i]);
  }

 private:
  std::vector<Word> words_;
  std::vector<std::string> lines_;
};

using Names = std::initializer_list<std::pair<Word, const char*>>;
#define NAMED(word) \
  { word, #word }

TEST_F(Encoding, Vectors) {
  for (const auto& [word, name] :
       Names{NAMED(fadd),  NAMED(fsub),  NAMED(fmul),  NAMED(fdiv), NAMED(fmla), NAMED(fmax), NAMED(fmin),
             NAMED(fcmeq), NAMED(fcmge), NAMED(fcmgt), NAMED(add),  NAMED(sub),  NAMED(cmeq), NAMED(cmge),
             NAMED(cmgt),  NAMED(uzp1),  NAMED(trn1),  NAMED(trn2), NAMED(zip1), NAMED(zip2)})
    expect_in_both_widths(word, name, 2);
  for (const auto& [word, name] :
       Names{NAMED(fsqrt), NAMED(frintn), NAMED(frintm), NAMED(frintp), NAMED(frintz), NAMED(fcvtzs), NAMED(scvtf)})
    expect_in_both_widths(word, name, 1);
  for (const auto& [word, name] : Names{NAMED(mul), NAMED(mla), NAMED(smax), NAMED(smin)})
    expect(word, text("{} v3.4s, v14.4s, v29.4s", name));
  for (const auto& [word, name] :
       Names{{and_bits, "and"}, NAMED(bic), NAMED(orr), NAMED(eor), NAMED(bsl), NAMED(bit), NAMED(bif)})
    expect(word, text("{} v3.16b, v14.16b, v29.16b", name));
  expect(mvn, "mvn v3.16b, v14.16b");
  expect(rev64, "rev64 v3.4s, v14.4s");
  expect(uaddlp, "uaddlp v3.2d, v14.4s");
  expect(umull, "umull v3.2d, v14.2s, v29.2s");
  expect(tbl, "tbl v3.16b, {v14.16b}, v29.16b");
  expect(ext(12), "ext v3.16b, v14.16b, v29.16b, #12");
  expect(movi_zero, "movi v3.2d, #0x0");
}

TEST_F(Encoding, Products) {
  expect(smlal, "smlal v3.4s, v14.4h, v29.4h");
  expect(smlal2, "smlal2 v3.4s, v14.8h, v29.8h");
  expect(sdot, "sdot v3.4s, v14.16b, v29.16b");
  expect(udot, "udot v3.4s, v14.16b, v29.16b");
  expect(usdot, "usdot v3.4s, v14.16b, v29.16b");
  expect(bfdot, "bfdot v3.4s, v14.8h, v29.8h");
  for (int lane = 0; lane < 4; ++lane) {
    expect(by_lane(fmla_lane, lane), text("fmla v3.4s, v14.4s, v29.s[{}]", lane));
    expect(by_lane(sdot_lane, lane), text("sdot v3.4s, v14.16b, v29.4b[{}]", lane));
    expect(by_lane(udot_lane, lane), text("udot v3.4s, v14.16b, v29.4b[{}]", lane));
    expect(by_lane(usdot_lane, lane), text("usdot v3.4s, v14.16b, v29.4b[{}]", lane));
    expect(by_lane(sudot_lane, lane), text("sudot v3.4s, v14.16b, v29.4b[{}]", lane));
    expect(by_lane(bfdot_lane, lane), text("bfdot v3.4s, v14.8h, v29.2h[{}]", lane));
  }
}

TEST_F(Encoding, LanesOfEverySize) {
  for (const int size : {1, 2, 4, 8}) {
    const char letter = "bhsd"[log2_of(size)];
    const std::string whole = text("{}{}", 16 / size, letter);
    for (int lane = 0; lane < 16 / size; ++lane) {
      expect(dup_lane(size, lane), text("dup v3.{}, v14.{}[{}]", whole, letter, lane));
      expect(access_lane(true, size, lane), text("ld1 {{v3.{}}}[{}], [x14]", letter, lane));
      expect(access_lane(false, size, lane), text("st1 {{v3.{}}}[{}], [x14]", letter, lane));
    }
    for (const int places : {1, 8 * size - 1})
      for (const auto& [word, name] :
           Names{{shl(size, places), "shl"}, {sshr(size, places), "sshr"}, {ushr(size, places), "ushr"}})
        expect(word, text("{0} v3.{1}, v14.{1}, #{2}", name, whole, places));
    if (size == 8) continue;
    const std::string half = text("{}{}", 8 / size, letter), twice = text("{}{}", 8 / size, "hsd"[log2_of(size)]);
    expect(sxtl(size), text("sxtl v3.{}, v14.{}", twice, half));
    expect(uxtl(size), text("uxtl v3.{}, v14.{}", twice, half));
    expect(xtn(size), text("xtn v3.{}, v14.{}", half, twice));
    expect(sqxtn(size), text("sqxtn v3.{}, v14.{}", half, twice));
  }
  expect(fcvtn, "fcvtn v3.4h, v14.4s");
  expect(fcvtn | wide, "fcvtn v3.2s, v14.2d");
  expect(fcvtl, "fcvtl v3.4s, v14.4h");
  expect(fcvtl | wide, "fcvtl v3.2d, v14.2s");
  expect(dup_scalar(4) | 14 << 5, "dup v3.4s, w14");
  expect(dup_scalar(8), "dup v3.2d, x14");
  expect(move_to_scalar(4), "smov x3, v14.s[0]");
  expect(move_to_scalar(8), "mov x3, v14.d[0]");
}

TEST_F(Encoding, ScalarsAndBranches) {
  for (const auto& [word, name] :
       Names{{add_x, "add"}, {sub_x, "sub"}, {subs_x, "subs"}, {orr_x, "orr"}, {mul_x, "mul"}, {sdiv_x, "sdiv"}})
    expect(word, text("{} x3, x14, x29", name));
  expect(at_distance(branch_if(Condition::not_equal), most_distance), "b.ne 0x100014");
  expect(at_distance(branch_if(Condition::less_equal), -5), "b.le 0x8");
  expect(at_distance(load_literal, 8), "ldr q3, 0x40");
  expect(msub_x(7), "msub x3, x14, x29, x7");
  expect(add_shifted(3), "add x3, x14, x29, uxtx #3");
  expect(add_shifted(2) | stack_pointer << 5, "add x3, sp, x29, lsl #2");
  expect(subs_immediate(1), "subs x3, x14, #0x1");
  expect(round_down(64) | stack_pointer, "and sp, x14, #0xffffffffffffffc0");
  expect(add_immediate(4095), "add x3, x14, #0xfff");
  expect(add_immediate(-0xfff000), "sub x3, x14, #0xfff, lsl #12");
  for (const int64_t value : {int64_t{4097}, int64_t{1} << 24, INT64_MIN}) EXPECT_FALSE(add_immediate(value));
  expect(move_part(movz, 0, 0xffff), "mov x3, #0xffff");
  expect(move_part(movn, 0, 1), "mov x3, #0xfffffffffffffffe");
  expect(move_part(movk, 3, 0x8001), "movk x3, #0x8001, lsl #48");
  expect(csel(Condition::less), "csel x3, x14, x29, lt");
  expect(csel(Condition::greater), "csel x3, x14, x29, gt");
  expect(ret, "ret");
}

TEST_F(Encoding, Addresses) {
  const auto expect_forms = [&](Access access, std::string_view scaled, std::string_view unscaled,
                                std::string_view what) {
    const int64_t bytes = access.bytes;
    expect(access.at_offset(4095 * bytes), text("{} {}, [x14, #{}]", scaled, what, 4095 * bytes));
    expect(access.at_offset(-256), text("{} {}, [x14, #-256]", unscaled, what));
    expect(access.at_index(1), text("{} {}, [x14, x29]", scaled, what));
    EXPECT_FALSE(access.at_offset(4096 * bytes) || access.at_offset(-257));
    if (bytes == 1) return;
    expect(access.at_offset(255), text("{} {}, [x14, #255]", unscaled, what));
    expect(access.at_index(access.bytes), text("{} {}, [x14, x29, lsl #{}]", scaled, what, log2_of(access.bytes)));
    EXPECT_FALSE(access.at_offset(257) || access.at_index(2 * access.bytes));
  };
  for (const bool loads : {false, true}) {
    const std::string_view scaled = loads ? "ldr" : "str", unscaled = loads ? "ldur" : "stur";
    for (const int bytes : {1, 2, 4, 8, 16})
      expect_forms(Access::of_vector(loads, bytes), scaled, unscaled, text("{}3", "bhsdq"[log2_of(bytes)]));
    expect_forms(Access::of_scalar(loads), scaled, unscaled, "x3");
  }
  expect_forms(Access::of_scalar(true, 4), "ldrsw", "ldursw", "x3");
  expect_forms(Access::of_prefetch(1), "prfm", "prfum", "pldl1keep");
  expect_forms(Access::of_prefetch(2), "prfm", "prfum", "pldl2keep");
}

}  // namespace
}  // namespace kiln::cpu::a64
