#include "cpu/kernels/chunk_kernel.hpp"

#include <bit>

#include "base/memory.hpp"

namespace kiln::cpu {
namespace {

using expr::Op;

/// Turns one chunk of one panel into numbers, a word at a time.
class Decoder {
 public:
  Decoder(Builder& builder, const Arithmetic& arithmetic, Address chunk)
      : b_(builder), arithmetic_(arithmetic), chunk_(chunk), bits_(expr::bit_count(arithmetic.b)) {
    if (arithmetic.a != f32) return;
    const Reg zero = arithmetic.zero_point ? load_zero_points() : Reg{};
    // A fraction would be lost beside a large origin.
    if (arithmetic.zero_point == f32 || expr::is_float_code(arithmetic.b)) late_zero_ = zero;
    for (int place = 0; place < 16; place += bits_) {
      const Reg origin = number(origin_at(place) + static_cast<float>(arithmetic.code_offset()));
      origins_.push_back(zero && !late_zero_ ? b_.op(Op::add, f32, zero, origin) : origin);
    }
  }

  Reg load_scales() const { return b_.load(arithmetic_.scale, chunk_ + arithmetic_.scales_at(), arithmetic_.lanes()); }
  Reg load_zero_points() const {
    const Reg zero = b_.load(*arithmetic_.zero_point, chunk_ + arithmetic_.zero_points_at(), arithmetic_.lanes());
    return arithmetic_.zero_point == f32 ? zero : b_.op(Op::convert, f32, zero);
  }

  /// A word has a piece for each word of A that it meets.
  int pieces() const { return arithmetic_.codes_a_word() / arithmetic_.word_terms(); }
  /// Which of those words that is.
  int word_of(int piece) const { return arithmetic_.a == f32 && bits_ == 4 ? piece / 2 + piece % 2 * 4 : piece; }

  /// The pieces of the word at `address` are asked for in order. They are not scaled.
  Reg piece(Address address, int piece) {
    if (arithmetic_.a == s8) {
      if (piece == 0) word_ = load(address);
      return bits_ == 8 ? word_ : masked(piece ? shifted(word_, 4) : word_, 0x0f0f0f0f);
    }
    const int place = piece * bits_;
    const Reg value =
        uses_table() || expr::is_float_code(arithmetic_.b) ? by_formula(address, place) : by_mask(address, place);
    return late_zero_ ? b_.op(Op::sub, f32, value, late_zero_) : value;
  }

 private:
  /// The f32 in which the bit at this place counts 1.
  static float origin_at(int place) { return static_cast<float>(1 << (23 - place)); }
  Reg number(float value) const { return b_.constant(f32, std::bit_cast<uint32_t>(value)); }
  Reg masked(Reg x, uint32_t mask) const { return b_.op(Op::bit_and, s32, x, b_.constant(s32, mask)); }
  Reg shifted(Reg x, int places) const { return b_.op(Op::shift_right, s32, x, {}, {}, places); }
  /// A load from a byte further on is a shift that costs no arithmetic. The scales follow, so it stays in the chunk.
  Reg load(Address address, int place = 0) const { return b_.load(s32, address + place / 8, arithmetic_.lanes()); }
  bool uses_table() const { return bits_ == 4 && arithmetic_.lanes() == 16 && !arithmetic_.zero_point; }

  /// With the high half all ones, one mask both picks a code and makes it the f32 origin + code.
  Reg by_mask(Address address, int place) {
    if (place % 16 == 0) word_ = b_.op(Op::bit_or, s32, load(address, place), b_.constant(s32, 0xffff0000));
    const uint32_t mask = std::bit_cast<uint32_t>(origin_at(place % 16)) | ((1U << bits_) - 1) << place % 16;
    return b_.op(Op::sub, f32, b_.op(Op::bitcast, f32, masked(word_, mask)), origins_[place % 16 / bits_]);
  }

  Reg by_formula(Address address, int place) {
    word_ = place % 8 ? shifted(word_, 4) : load(address, place);
    expr::Formula formula;
    if (uses_table()) {
      std::vector<uint64_t> table;
      for (int code = 0; code < 16; ++code) {
        const expr::Expr value = decode(formula.constant(s32, code - arithmetic_.code_offset()), arithmetic_.b);
        table.push_back(convert(value, f32).node().bits);
      }
      return b_.permute(b_.constant_lanes(f32, table), word_);
    }
    const int result = decode(formula.load(0, s32), arithmetic_.b).id;
    NodeValues values(formula.nodes.size());
    values[0] = word_;
    emit_node(b_, formula, result, {&values, 1}, {});
    return values[result];
  }

  Builder& b_;
  const Arithmetic& arithmetic_;
  const Address chunk_;
  const int bits_;
  std::vector<Reg> origins_;
  Reg word_, late_zero_;
};

/// The registers hold the sums of one stretch of a chunk. Those are scaled and added to totals in memory.
class ChunkTile {
 public:
  ChunkTile(Builder& builder, const ProductLayout& layout, int rows, int vectors)
      : b_(builder),
        layout_(layout),
        arithmetic_(layout.arithmetic),
        rows_(rows),
        vectors_(vectors),
        has_short_sums_(arithmetic_.a == s8 && !machine().dots.u8_s8 && !machine().dots.s8_s8),
        totals_(builder.local_memory(rows * vectors * machine().vector_bytes)) {}

  std::vector<Reg> run(Reg a, Reg b, Reg chunks) {
    for (int cell = 0; cell < rows_ * vectors_; ++cell) {
      // A tiny tile would wait for each total to come back from memory.
      if (rows_ * vectors_ <= 2) held_totals_.push_back(b_.variable(b_.constant(f32, 0)));
      set_total(cell, b_.constant(f32, 0));
    }
    a_ = b_.variable(a), panels_ = b_.variable(b);
    // Fetching runs some chunks ahead, and from the end of these panels on into the next tile's.
    const int64_t lead = ceil_div(std::max(least_lead_bytes, bytes_in_flight / vectors_), layout_.b_depth_stride);
    ahead_ = b_.variable(b_.offset(b, lead * layout_.b_depth_stride));
    const Reg is_past = b_.variable(b_.scalar_op(Op::sub, b_.scalar(lead + 1), chunks));
    b_.loop(chunks, [&] {
      b_.when(is_past, [&] {
        b_.assign(ahead_, b_.offset(b, vectors_ * layout_.b_vector_stride));
        b_.assign(is_past, b_.scalar(INT32_MIN));
      });
      for (int64_t bytes = arithmetic_.scales_at(); bytes < layout_.b_depth_stride; bytes += cache_line)
        for (int vector = 0; vector < vectors_; ++vector) b_.prefetch(panel(ahead_, vector) + bytes, 1);
      const int stretch = has_short_sums_ ? std::min(arithmetic_.chunk, most_short_terms) : arithmetic_.chunk;
      for (int first = 0; first < arithmetic_.chunk; first += stretch) add_stretch(first, stretch);
      b_.advance(a_, layout_.a_bytes(layout_.a_depth_stride));
      b_.advance(panels_, layout_.b_depth_stride);
      b_.advance(ahead_, layout_.b_depth_stride);
      b_.advance(is_past, 1);
    });
    std::vector<Reg> sums;
    for (int cell = 0; cell < rows_ * vectors_; ++cell) sums.push_back(total(cell));
    return sums;
  }

 private:
  /// Half of them go into each 16-bit sum, and 16 * 15 * 128 fits that.
  static constexpr int most_short_terms = 32;
  static constexpr int64_t least_lead_bytes = 1280, bytes_in_flight = 6144;

  Address total_at(int cell) const { return {totals_, int64_t{cell} * machine().vector_bytes}; }
  Reg total(int cell) const {
    return held_totals_.empty() ? b_.load(f32, total_at(cell), machine().lanes()) : held_totals_[cell];
  }
  void set_total(int cell, Reg value) const {
    held_totals_.empty() ? b_.store(f32, total_at(cell), value, machine().lanes())
                         : b_.assign(held_totals_[cell], value);
  }
  Address row_word(Reg a, int row, int64_t word) const {
    return {a, layout_.a_bytes(row * layout_.a_row_stride + word)};
  }
  Address panel(Reg panels, int vector) const { return {panels, vector * layout_.b_vector_stride}; }

  /// What a row's integer sums start from.
  Reg start(int row, bool is_first) const {
    const bool takes_offset = arithmetic_.a == s8 && is_first && !arithmetic_.zero_point;
    return takes_offset ? b_.broadcast(s32, row_word(a_, row, arithmetic_.chunk / 4 + 1))
                        : b_.constant(expr::compute_type(arithmetic_.a), 0);
  }

  void add_stretch(int first, int terms) {
    std::vector<Decoder> decoders;
    for (int vector = 0; vector < vectors_; ++vector) decoders.emplace_back(b_, arithmetic_, panel(panels_, vector));
    std::vector<Reg> sums;
    for (int cell = 0; cell < rows_ * vectors_; ++cell)
      sums.push_back(b_.variable(start(cell / vectors_, !has_short_sums_)));
    const int turn = std::min(terms, 8 * arithmetic_.word_terms()), per_word = arithmetic_.codes_a_word();
    if (turn == terms) {
      multiply(decoders, sums, a_, panels_, ahead_, {first / per_word, (first + terms) / per_word});
    } else {
      const Reg a = b_.variable(a_), panels = b_.variable(panels_), ahead = b_.variable(ahead_);
      b_.loop(b_.scalar(terms / turn), [&] {
        multiply(decoders, sums, a, panels, ahead, {0, turn / per_word});
        b_.advance(a, int64_t{turn} * size_of(arithmetic_.a));
        for (Reg pointer : {panels, ahead}) b_.advance(pointer, int64_t{turn} / per_word * machine().vector_bytes);
      });
    }
    for (int vector = 0; vector < vectors_; ++vector) add_to_totals(decoders[vector], sums, vector, first == 0);
  }

  void multiply(std::span<Decoder> decoders, std::span<const Reg> sums, Reg a, Reg panels, Reg ahead, Range words) {
    const bool is_float = arithmetic_.a == f32;
    const int pieces = decoders[0].pieces();
    for (int64_t word = words.first; word < words.end; ++word)
      for (int piece = 0; piece < pieces; ++piece) {
        const auto of_row = [&](int row) {
          return b_.broadcast(is_float ? f32 : s32, row_word(a, row, word * pieces + decoders[0].word_of(piece)));
        };
        const auto of_vector = [&](int vector) {
          const int64_t bytes = word * machine().vector_bytes;
          if (piece == vector % pieces && bytes % cache_line == 0) b_.prefetch(panel(ahead, vector) + bytes, 1);
          return decoders[vector].piece(panel(panels, vector) + bytes, piece);
        };
        for_each_product(rows_, vectors_, of_row, of_vector, [&](int cell, Reg x, Reg codes) {
          if (is_float)
            b_.update(sums[cell], Op::fma, codes, x, sums[cell]);
          else if (has_short_sums_)
            b_.short_dot(sums[cell], codes, x);
          else
            b_.dot(sums[cell], machine().dots.u8_s8 ? u8 : s8, codes, s8, x);
        });
      }
  }

  void add_to_totals(const Decoder& decoder, std::span<const Reg> sums, int vector, bool is_first) {
    const Reg scales = decoder.load_scales();
    Reg zero;
    if (arithmetic_.a == s8 && arithmetic_.zero_point && is_first) {
      zero = decoder.load_zero_points();
      if (const auto offset = static_cast<float>(arithmetic_.code_offset()); offset != 0)
        zero = b_.op(Op::add, f32, zero, b_.constant(f32, std::bit_cast<uint32_t>(offset)));
    }
    for (int row = 0; row < rows_; ++row) {
      const int cell = row * vectors_ + vector;
      const auto trailer = [&](int word) { return b_.broadcast(f32, row_word(a_, row, arithmetic_.chunk / 4 + word)); };
      Reg sum = sums[cell];
      if (has_short_sums_) {
        sum = b_.variable(start(row, is_first));
        b_.dot(sum, s16, sums[cell], s16, b_.constant(s32, 0x00010001));
      }
      if (arithmetic_.a == s8) {
        sum = b_.op(Op::convert, f32, sum);
        sum = b_.op(Op::mul, f32, zero ? b_.op(Op::fma, f32, zero, trailer(1), sum) : sum, trailer(0));
      }
      set_total(cell, b_.op(Op::fma, f32, sum, scales, total(cell)));
    }
  }

  Builder& b_;
  const ProductLayout& layout_;
  const Arithmetic& arithmetic_;
  const int rows_, vectors_;
  const bool has_short_sums_;
  const Reg totals_;
  std::vector<Reg> held_totals_;
  Reg a_, panels_, ahead_;
};

/// Widens one step of a panel, and moves `to` past it.
void widen_step(Builder& b, const Arithmetic& arithmetic, Reg from, Reg to) {
  const int lanes = arithmetic.lanes();
  const int64_t vector_bytes = machine().vector_bytes;
  if (!arithmetic.chunk) {
    b.store(arithmetic.sum_type(), {to}, load_b(b, arithmetic, {from}, lanes), lanes);
    return b.advance(to, lanes * arithmetic.word_bytes());
  }
  Decoder decoder(b, arithmetic, {from});
  const Reg scales = decoder.load_scales(), word = b.variable(from);
  b.loop(b.scalar(arithmetic.chunk / arithmetic.codes_a_word()), [&] {
    for (int piece = 0; piece < decoder.pieces(); ++piece)
      b.store(f32, {to, decoder.word_of(piece) * vector_bytes},
              b.op(Op::mul, f32, decoder.piece({word}, piece), scales), lanes);
    b.advance(word, vector_bytes);
    b.advance(to, decoder.pieces() * vector_bytes);
  });
}

}  // namespace

Reg load_b(Builder& builder, const Arithmetic& arithmetic, Address address, int lanes) {
  if (arithmetic.word_terms() == 1) return builder.load(arithmetic.b, address, lanes);
  return arithmetic.widens_b() ? builder.load_pairs(arithmetic.b, address, lanes) : builder.load(s32, address, lanes);
}

std::vector<Reg> sum_over_chunks(Builder& builder, const ProductLayout& layout, int rows, int vectors, Reg a, Reg b,
                                 Reg chunks) {
  return ChunkTile(builder, layout, rows, vectors).run(a, b, chunks);
}

KernelPointer widening_kernel(const ProductLayout& layout) {
  Key key;
  key << layout.arithmetic << layout.tap_count << layout.b_vector_stride << layout.b_tap_stride;
  return cached_kernel("widen", key, [&](Builder& b) {
    const Reg to = b.variable(b.argument(1));
    const auto walk = [&](Reg count, Reg start, int64_t stride, const auto& body) {
      const Reg at = b.variable(start);
      b.loop(count, [&] {
        body(at);
        b.advance(at, layout.b_bytes(stride));
      });
    };
    walk(b.argument(2), b.argument(0), layout.b_vector_stride, [&](Reg panel) {
      walk(b.scalar(layout.tap_count), panel, layout.b_tap_stride, [&](Reg tap) {
        walk(b.argument(3), tap, layout.b_depth_stride, [&](Reg step) { widen_step(b, layout.arithmetic, step, to); });
      });
    });
  });
}

}  // namespace kiln::cpu
