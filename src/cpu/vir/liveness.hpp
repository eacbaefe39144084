// When each register of an expanded function is needed, and what a loop asks of the machine's registers.
#pragma once

#include <array>
#include <vector>

#include "cpu/vir/function.hpp"

namespace kiln::cpu::vir {

class Liveness {
 public:
  static constexpr int never = INT32_MAX;

  struct Range {
    int begin = -1;  ///< The first write, or -1 for a value that no instruction sets.
    int end = -1;    ///< The last use, or the end of the outermost loop that repeats that use but not the first write.
    int first_use = never;
    Reg next_to_end;  ///< Links the ranges that end at one position.
  };

  struct Point {
    /// The arguments, the address's base and index, and the result. Those that need no register are left out.
    std::array<Reg, 6> operands;
    std::array<int, 6> next_use;
    Reg first_to_end;
    int block_end = -1;
  };
  static constexpr int base = 3, index = 4, result = 5;

  /// A value from outside a loop that the loop uses.
  struct Import {
    Reg reg;
    int64_t benefit = 0;  ///< Of holding it in a register.
    bool is_written = false;
  };

  /// Each array is indexed by bank.
  struct Demand {
    std::vector<Import> imports;
    std::array<int, bank_count> peak = {};  ///< The most values from inside the loop that are live at once.
    std::array<int, bank_count> peak_fetching =
        {};  ///< The same, with room to fetch constants and arguments as they are used.
  };

  explicit Liveness(const Function& function);

  const Range& operator[](Reg reg) const { return ranges_[reg.id]; }
  const Point& operator[](int position) const { return points_[position]; }
  Demand demand_of_loop(int head);

 private:
  const Function& function_;
  std::vector<Range> ranges_;
  std::vector<Point> points_;
  std::vector<int> import_numbers_;  // All -1 between calls.
};

}  // namespace kiln::cpu::vir
