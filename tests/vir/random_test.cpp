// Random programs with more live values than registers must leave the same bits as the interpreter does.
#include <random>

#include "support.hpp"

namespace kiln::cpu::vir {
namespace {

constexpr int buffers = 12, numbers = 24, buffer_bytes = 4096;

class RandomProgram {
 public:
  explicit RandomProgram(unsigned seed) : random_(seed) {}

  Function build() && {
    for (int i = 0; i < buffers; ++i) scope_.pointers.push_back(b_.argument(i));
    for (int i = 0, count = 1 + below(numbers); i < count; ++i) scope_.scalars.push_back(b_.argument(buffers + i));
    for (int64_t value : {0L, 3L, -5L, 1L << 35}) scope_.scalars.push_back(b_.scalar(value));
    for (int i = 0, count = 1 + below(12); i < count; ++i)
      scope_.vectors.push_back(b_.constant(s32, i ? random_() : 0));
    for (int i = 0, count = below(20); i < count; ++i) add_variable(true);
    for (int i = 0, count = below(16); i < count; ++i) add_variable(false);
    block(0);
    for (Reg vector : scope_.vector_variables) observe(vector);
    for (Reg scalar : scope_.scalar_variables) observe(b_.splat(s32, scalar));
    return std::move(b_).finish();
  }

 private:
  struct Scope {
    std::vector<Reg> pointers, scalars, vectors, scalar_variables, vector_variables;
  };

  int below(int limit) { return static_cast<int>(random_() % limit); }
  /// Recent values are likelier, so that some have one use and others live long.
  Reg pick(const std::vector<Reg>& regs) {
    const int count = static_cast<int>(regs.size());
    return regs[count - 1 - below(below(2) ? count : std::min(count, 3))];
  }
  Reg vector() { return below(6) ? pick(scope_.vectors) : b_.load(s32, address(), lanes_); }
  Reg scalar() { return pick(scope_.scalars); }
  Reg clamped(int64_t low, int64_t high) {
    const Reg at_least = b_.scalar_op(Op::max, scalar(), b_.scalar(low));
    return b_.scalar_op(Op::min, at_least, b_.scalar(high));
  }
  Address address() {
    const Reg base = pick(scope_.pointers);
    return {base, int64_t{4} * below(below(3) ? 16 : 200), below(5) ? Reg{} : clamped(0, 100)};
  }
  /// Small whole numbers, so that no NaN appears.
  Reg real() { return b_.op(Op::convert, f32, b_.op(Op::shift_right_signed, s32, vector(), {}, {}, 23)); }

  /// Mixes a value into memory, where no later store hides it.
  void observe(Reg value) {
    const Address sum = {b_.argument(buffers + numbers)};
    const Reg scaled = b_.op(Op::mul, s32, b_.load(s32, sum, lanes_), b_.constant(s32, 31));
    b_.store(s32, sum, b_.op(Op::add, s32, scaled, value), lanes_);
  }

  void add_variable(bool is_vector) {
    const Reg variable = b_.variable(is_vector ? vector() : scalar());
    (is_vector ? scope_.vectors : scope_.scalars).push_back(variable);
    (is_vector ? scope_.vector_variables : scope_.scalar_variables).push_back(variable);
  }

  void change_variable(bool is_vector) {
    const std::vector<Reg>& variables = is_vector ? scope_.vector_variables : scope_.scalar_variables;
    if (variables.empty()) return;
    const Reg variable = pick(variables);
    std::array args = {variable, is_vector ? vector() : scalar()};
    if (below(4) == 0) return b_.assign(variable, args[1]);
    if (below(4) == 0) args[0] = is_vector ? vector() : scalar();
    if (below(2)) std::swap(args[0], args[1]);
    if (is_vector && below(4) == 0) return b_.update(variable, Op::fma, vector(), args[0], args[1]);
    b_.update(variable, std::array{Op::add, Op::sub, Op::sub, Op::mul, Op::max}[below(5)], args[0], args[1]);
  }

  Reg new_vector() {
    switch (below(11)) {
      case 0: return b_.splat(s32, scalar());
      case 1: return b_.broadcast(s16, address());
      case 2: {
        const Address start = address();
        return b_.load_strided(s32, start, clamped(0, 40), lanes_);
      }
      case 3: {
        std::array<Reg, 3> args;
        for (Reg& arg : args) arg = below(3) ? real() : b_.constant(f32, expr::bits_of(f32, below(9)));
        const Reg result = b_.op(Op::fma, f32, args[0], args[1], args[2]);
        if (below(2)) observe(b_.op(Op::bitcast, s32, args[below(3)]));
        return b_.op(Op::bitcast, s32, result);
      }
      case 4: {
        const std::array args = {vector(), vector(), vector(), vector()};
        return b_.op(Op::select, s32, b_.op(Op::less, boolean, args[0], args[1]), args[2], args[3]);
      }
      case 5: return b_.load(s32, address(), lanes_);
      case 6: {
        // Some targets merge these into one load.
        const Address start = address();
        for (int64_t i = 0; i < 3; ++i) scope_.vectors.push_back(b_.broadcast(s32, start + 4 * i));
        if (below(4) == 0) b_.store(s32, start + 12, vector(), 1);
        return b_.broadcast(s32, start + 12);
      }
      default: {
        const std::array args = {vector(), vector()};
        return b_.op(std::array{Op::add, Op::sub, Op::bit_xor, Op::mul, Op::rem}[below(5)], s32, args[0], args[1]);
      }
    }
  }

  Reg new_scalar() {
    if (below(6) == 0) return b_.load_scalar(address());
    if (below(6) == 0) return b_.first_lane(vector());
    const std::array args = {scalar(), scalar()};
    if (below(12) == 0) return b_.first_lane(b_.op(Op::div, s64, b_.splat(s64, args[0]), b_.splat(s64, args[1])));
    return b_.scalar_op(std::array{Op::add, Op::sub, Op::mul, Op::min}[below(4)], args[0], args[1]);
  }

  void nest(int depth) {
    const Scope outer = scope_;
    const Reg pointer = b_.variable(pick(scope_.pointers));
    const auto body = [&] {
      scope_.pointers.push_back(pointer);
      block(depth + 1);
      const Reg before = b_.load(s32, {pointer}, lanes_);
      b_.advance(pointer, 12);
      observe(before);
    };
    if (below(3) == 0)
      b_.when(scalar(), body);
    else
      b_.loop(below(3) ? clamped(below(3) - 1, 3) : b_.scalar(below(4)), body);
    scope_ = outer;
  }

  void block(int depth) {
    for (int left = below(size_); left >= 0; --left) {
      const int choice = below(32);
      if (choice < 10) {
        scope_.vectors.push_back(new_vector());
      } else if (choice < 14) {
        scope_.scalars.push_back(new_scalar());
      } else if (choice < 22) {
        change_variable(choice < 19);
      } else if (choice < 24) {
        add_variable(choice == 22);
      } else if (choice < 26) {
        const Address target = address();
        const Reg value = vector();
        b_.store(s32, target, value, 1 + below(lanes_));
      } else if (choice < 29) {
        observe(choice == 26 ? b_.splat(s32, scalar()) : vector());
      } else if (depth < 4 && blocks_left_-- > 0) {
        nest(depth);
      }
    }
  }

  std::mt19937 random_;
  int lanes_ = lanes_of(s32);
  int size_ = 8 << below(5);
  int blocks_left_ = 12;
  Builder b_;
  Scope scope_;
};

std::vector<uint8_t> run(const Kernel& kernel, unsigned seed) {
  std::mt19937_64 random(seed);
  std::vector<uint8_t> memory(size_t{buffers + 1} * buffer_bytes);
  for (size_t at = 0; at < memory.size(); at += 8) expr::store_element(s64, &memory[at], random());
  std::array<int64_t, buffers + numbers + 1> arguments;
  for (size_t i = 0; i < buffers; ++i) arguments[i] = word(&memory[i * buffer_bytes]);
  for (int i = 0; i < numbers; ++i) arguments[buffers + i] = static_cast<int64_t>(random() % 20) - 4;
  arguments.back() = word(&memory[size_t{buffers} * buffer_bytes]);
  kernel(arguments.data());
  return memory;
}

TEST(RandomPrograms, MatchTheInterpreter) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    const Function function = RandomProgram(seed).build();
    ASSERT_TRUE(run(Kernel(function, "random"), seed) == run(Kernel(function, "random", true), seed))
        << "seed " << seed << '\n'
        << to_string(function);
  }
}

}  // namespace
}  // namespace kiln::cpu::vir
