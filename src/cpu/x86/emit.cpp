// Encodes allocated code, from SSE4.1 to AVX-512.
#if defined(__x86_64__)

#define XBYAK_NO_OP_NAMES
#include <xbyak/xbyak.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#include "cpu/x86/instructions.hpp"

namespace kiln::cpu::x86 {
namespace {

using expr::Op;
using vir::Code;
using vir::Instruction;
using vir::Place;
using vir::Placed;
using Xbyak::Operand;
using Xbyak::Reg64;
using Xbyak::Xmm;
using Xbyak::Ymm;

/// Those that a callee may overwrite come first.
constexpr std::array<int, scalar_registers> scalar_order = {
    Operand::RAX, Operand::RCX, Operand::RDX, Operand::RSI, Operand::R8,  Operand::R9,  Operand::R10,
    Operand::R11, Operand::RBX, Operand::RBP, Operand::R12, Operand::R13, Operand::R14, Operand::R15};
constexpr int first_preserved = 8;
/// Windows also has a callee preserve rdi, rsi and the low 16 bytes of these vector registers.
constexpr int first_preserved_vector = 6, preserved_vectors = 10;
constexpr uint32_t page_bytes = 4096;
/// The most bytes that one placed instruction can take, and the entry and exit together.
constexpr size_t longest_sequence = 96, longest_entry_and_exit = 384;
/// The vector register that Features::reserved_vectors keeps.
constexpr Place spare = {Place::reg, -1};

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/// Some of Xbyak's signatures ask for a Ymm, and take one of any width.
const Ymm& vector_register(int number, int bytes) {
  static const auto table = [] {
    std::array<std::array<Ymm, 3>, 32> registers;
    for (int i = 0; i < 32; ++i) registers[i] = {Ymm(i, Operand::XMM, 128), Ymm(i), Xbyak::Zmm(i)};
    return registers;
  }();
  return table[number][(bytes > 16) + (bytes > 32)];
}

class Emitter : Xbyak::CodeGenerator {
 public:
  Emitter(const vir::Function& function, const Features& features, uint8_t* buffer, size_t capacity)
      : CodeGenerator(capacity, buffer),
        function_(function),
        features_(features),
        is_sse_(features.level == Features::sse41),
        vector_bytes_(features.vector_bytes()),
        pool_indices_(function.values.size(), -1) {
    for (int i = 0; i < scalar_registers; ++i) scalars_[i] = Reg64(scalar_order[i]);
    links_.reserve(256);
  }

  vir::MachineCode run(const vir::Allocation& allocation) {
    std::vector<Reg64> pushed;
    if (features_.windows) pushed = {rdi, rsi};
    for (int i = first_preserved; i < allocation.scalar_registers; ++i) pushed.push_back(scalars_[i]);
    const int saved_vectors = features_.windows ? preserved_vectors : 0;
    const auto saved_at = static_cast<int32_t>(round_up(allocation.frame_bytes, 16));
    const auto saved = [&](int i) { return Place{.kind = Place::slot, .offset = saved_at + 16 * i}; };
    const auto preserved = [&](int i) {
      return Place{Place::reg, static_cast<int8_t>(first_preserved_vector + i - features_.reserved_vectors())};
    };
    const uint32_t frame = saved(saved_vectors).offset;

    for (const Reg64& reg : pushed) push(reg);
    if (features_.windows) mov(rdi, rcx);
    if (frame) open_frame(frame);
    for (int i = 0; i < saved_vectors; ++i) store(memory(saved(i)), preserved(i), 16);
    for (const Placed& placed : allocation.code) {
      encode(placed);
      link_constant();
    }
    if (needs_fence_) sfence();
    if (uses_tiles_) tilerelease();
    for (int i = 0; i < saved_vectors; ++i) load(preserved(i), memory(saved(i)), 16);
    if (frame) mov(rsp, ptr[rsp + frame]);
    for (size_t i = pushed.size(); i-- > 0;) pop(pushed[i]);
    if (!is_sse_) vzeroupper();
    ret();
    return with_constants();
  }

 private:
  struct Block {
    Xbyak::Label top, exit;
  };
  /// A reference to a constant, whose distance is known once all the code is.
  struct Link {
    int instruction_end;
    int constant;
  };

  const Reg64& scalar(Place place) const { return scalars_[place.number]; }
  /// The narrowest register that holds so many bytes.
  const Ymm& vector(Place place, int bytes) const {
    return vector_register(place.number + features_.reserved_vectors(), bytes);
  }
  const Ymm& whole(Place place) const { return vector(place, vector_bytes_); }
  const Xmm& low(Place place) const { return vector(place, 16); }
  static Xbyak::Opmask mask(Place place) { return Xbyak::Opmask(place.number + 1); }

  /// A stack grows only if its pages are touched in order, on Windows; elsewhere this keeps from jumping over a guard.
  void open_frame(uint32_t bytes) {
    mov(rax, rsp);
    for (uint32_t depth = page_bytes; depth < bytes + 2 * vir::max_vector_bytes; depth += page_bytes) {
      sub(rsp, page_bytes);
      test(ptr[rsp], eax);
    }
    lea(rsp, ptr[rax - (bytes + 8)]);
    and_(rsp, -vir::max_vector_bytes);
    mov(ptr[rsp + bytes], rax);
  }

  Xbyak::Address memory(Place place, const Xbyak::AddressFrame& size) {
    switch (place.kind) {
      case Place::argument: return size[rdi + 8 * static_cast<size_t>(place.offset)];
      case Place::constant: pending_constant_ = place.offset; return size[rip + placeholder];
      default: break;
    }
    const Xbyak::RegExp start = (place.number < 0 ? rsp : scalar(place)) + static_cast<size_t>(place.offset);
    return size[place.index < 0 ? start : start + scalars_[place.index] * place.scale];
  }
  Xbyak::Address memory(Place place) { return memory(place, ptr); }

  // An operand that may be a register or memory. It lasts until the next is asked for.
  const Operand& keep(Place place, const Xbyak::AddressFrame& size) {
    return *new (&kept_) Xbyak::Address(memory(place, size));
  }
  const Operand& any(Place place, int bytes) { return place.is_reg() ? vector(place, bytes) : keep(place, ptr); }
  const Operand& any_scalar(Place place) { return place.is_reg() ? scalar(place) : keep(place, qword); }

  /// Follows each machine instruction that may have read a constant.
  void link_constant() {
    if (pending_constant_ < 0) return;
    const int id = std::exchange(pending_constant_, -1);
    if (pool_indices_[id] < 0) {
      pool_indices_[id] = static_cast<int>(constants_.size());
      constants_.push_back(id);
    }
    links_.push_back({static_cast<int>(getSize()), pool_indices_[id]});
  }

  vir::MachineCode with_constants() {
    const size_t pool = round_up(getSize(), vir::MachineCode::alignment);

    vir::MachineCode code = {std::vector<uint8_t>(pool + constants_.size() * vector_bytes_), getSize()};
    std::memcpy(code.bytes.data(), getCode(), getSize());
    for (const Link& link : links_) {
      // The displacement ends its instruction, or is followed by one byte of immediate.
      uint8_t* field = &code.bytes[link.instruction_end - 4];
      if (std::memcmp(field, &placeholder, 4) != 0) --field;
      const int32_t distance = static_cast<int>(pool) + vector_bytes_ * link.constant - link.instruction_end;
      std::memcpy(field, &distance, 4);
    }
    for (size_t i = 0; i < constants_.size(); ++i)
      std::memcpy(&code.bytes[pool + i * vector_bytes_], function_.bytes_of({constants_[i]}).data(), vector_bytes_);
    return code;
  }

  void encode(const Placed& placed) {
    const Place to = placed.result, a = placed.args[0];
    if (!placed.instruction)
      return placed.vector ? copy_vector(to, a) : placed.mask ? copy_mask(to, a) : copy_scalar(to, a);
    const Instruction& instruction = *placed.instruction;
    switch (instruction.code) {
      case Code::native: return encode_native(instruction, placed);
      case Code::scalar_op: return encode_scalar(instruction, scalar(to), a, placed.args[1]);
      case Code::load_scalar:
        return instruction.type == s64 ? mov(scalar(to), memory(placed.address))
                                       : movsxd(scalar(to), memory(placed.address, dword));
      case Code::prefetch:
        return instruction.immediate == 1 || features_.fills_first_cache ? prefetcht0(memory(placed.address))
                                                                         : prefetcht1(memory(placed.address));
      case Code::load:
        if (instruction.broadcast) return vbroadcastss(whole(to), memory(placed.address));
        return load(to, memory(placed.address), instruction.bytes);
      case Code::store: return store(memory(placed.address), a, instruction.bytes);
      case Code::store_streaming:
        needs_fence_ = true;
        return is_sse_ ? movntps(memory(placed.address), low(a)) : vmovntps(memory(placed.address), whole(a));
      case Code::shape_matrices: return configure_tiles(instruction);
      case Code::clear_matrix: return tilezero(tile(instruction, 0));
      case Code::load_matrix: return tileloadd(tile(instruction, 0), rows_at(placed.address, a));
      case Code::store_matrix: return tilestored(rows_at(placed.address, a), tile(instruction, 0));
      case Code::matrix_dot: return multiply_tiles(instruction);
      case Code::end: return close_block(a);
      default: return open_block(instruction, a);
    }
  }

  static Xbyak::Tmm tile(const Instruction& instruction, int index) {
    return Xbyak::Tmm(instruction.byte_of_immediate(index));
  }

  Xbyak::Address rows_at(Place address, Place stride) {
    address.index = stride.number;
    return memory(address);
  }

  /// Each kernel does this itself and undoes it, so it may run on any thread, between other users of the tiles.
  void configure_tiles(const Instruction& instruction) {
    std::array<uint8_t, 64> configuration = {1};  // The palette, then at 16 the bytes of a row, and at 48 the rows.
    for (int i = 0; i < vir::matrix_registers; ++i) {
      configuration[48 + i] = static_cast<uint8_t>(instruction.byte_of_immediate(i));
      configuration[16 + 2 * i] = configuration[48 + i] ? vir::max_vector_bytes : 0;
    }
    Xbyak::Label data, code;
    jmp(code);
    L(data);
    db(configuration.data(), configuration.size());
    L(code);
    ldtilecfg(ptr[rip + data]);
    uses_tiles_ = true;
  }

  void multiply_tiles(const Instruction& instruction) {
    const Xbyak::Tmm sums = tile(instruction, 0), a = tile(instruction, 1), b = tile(instruction, 2);
    if (instruction.type == bf16) return tdpbf16ps(sums, a, b);
    if (instruction.source == s8) return instruction.type == s8 ? tdpbssd(sums, a, b) : tdpbsud(sums, a, b);
    return instruction.type == s8 ? tdpbusd(sums, a, b) : tdpbuud(sums, a, b);
  }

  void open_block(const Instruction& instruction, Place count) {
    Block& block = *blocks_.emplace_back(std::make_unique<Block>());
    if (!instruction.immediate) {
      if (count.is_reg())
        test(scalar(count), scalar(count));
      else
        cmp(memory(count, qword), 0);
      jle(block.exit, T_NEAR);
    }
    if (instruction.code != Code::loop) return;
    nop(round_up(getSize(), 32) - getSize());
    L(block.top);
  }

  void close_block(Place counter) {
    Block& block = *blocks_.back();
    if (counter.kind != Place::none) {
      dec(any_scalar(counter));
      jnz(block.top);
    }
    L(block.exit);
    blocks_.pop_back();
  }

  void copy_vector(Place to, Place from) {
    if (to == from) return;
    if (!to.is_reg()) return store(memory(to), from, vector_bytes_);
    if (from.is_reg()) return is_sse_ ? movaps(low(to), low(from)) : vmovaps(whole(to), whole(from));
    if (from.kind == Place::constant && function_.is_constant({from.offset}) && function_[{from.offset}].bits == 0)
      return is_sse_ ? xorps(low(to), low(to)) : vxorps(low(to), low(to), low(to));
    load(to, memory(from), vector_bytes_);
    link_constant();
  }

  void copy_mask(Place to, Place from) {
    if (!to.is_reg()) return kmovq(memory(to), mask(from));
    return from.is_reg() ? kmovq(mask(to), mask(from)) : kmovq(mask(to), memory(from));
  }

  void copy_scalar(Place to, Place from) {
    if (!to.is_reg())
      mov(memory(to), scalar(from));
    else if (from.kind == Place::immediate)
      mov(scalar(to), function_[{from.offset}].bits);
    else if (from.kind == Place::frame_address)
      lea(scalar(to), memory(from));
    else
      mov(scalar(to), any_scalar(from));
  }

// An instruction whose two encodings take the same operands.
#define KILN_EITHER(name, ...) (is_sse_ ? name(__VA_ARGS__) : v##name(__VA_ARGS__))

  void load(Place to, const Xbyak::Address& from, int bytes) {
    if (bytes == 4) return KILN_EITHER(movss, low(to), from);
    if (bytes == 8) return KILN_EITHER(movsd, low(to), from);
    KILN_EITHER(movups, vector(to, bytes), from);
  }

  void store(const Xbyak::Address& to, Place from, int bytes) {
    if (bytes == 4) return KILN_EITHER(movss, to, low(from));
    if (bytes == 8) return KILN_EITHER(movsd, to, low(from));
    KILN_EITHER(movups, to, vector(from, bytes));
  }

  void encode_scalar(const Instruction& instruction, const Reg64& to, Place a, Place b) {
    const auto is_result = [&](Place place) { return place.is_reg() && scalar(place) == to; };
    const Op op = instruction.op;
    if (op == Op::div || op == Op::rem) return divide(to, scalar(a), scalar(b), op == Op::div ? rax : rdx);
    if (b.kind == Place::none) {
      const auto value = static_cast<int32_t>(instruction.immediate);
      if (op == Op::mul) return imul(to, any_scalar(a), value);
      if (a.is_reg() && !is_result(a)) return lea(to, ptr[scalar(a) + static_cast<size_t>(value)]);
      if (!a.is_reg()) mov(to, memory(a));
      return add(to, value);
    }
    const bool is_swapped = !is_result(a) && (is_result(b) || !b.is_reg());
    if (is_swapped) std::swap(a, b);
    switch (op) {
      case Op::add:
        if (a.is_reg() && !is_result(a)) return lea(to, ptr[scalar(a) + scalar(b)]);
        if (!a.is_reg()) mov(to, memory(a));
        return add(to, any_scalar(b));
      case Op::sub:
        sub(to, any_scalar(b));
        if (is_swapped) neg(to);
        return;
      case Op::mul: return imul(to, any_scalar(b));
      default: cmp(to, any_scalar(b)); return op == Op::min ? cmovg(to, any_scalar(b)) : cmovl(to, any_scalar(b));
    }
  }

  /// idiv works in rax and rdx, which this borrows. It would trap on a divisor of 0, and can on -1.
  void divide(const Reg64& to, const Reg64& dividend, const Reg64& divisor, const Reg64& answer) {
    Xbyak::Label regular, done;
    push(rax);
    push(rdx);
    push(divisor);
    mov(rax, dividend);
    mov(rdx, ptr[rsp]);
    inc(rdx);
    cmp(rdx, 1);
    ja(regular);
    imul(rax, ptr[rsp]);
    xor_(edx, edx);
    jmp(done);
    L(regular);
    cqo();
    idiv(qword[rsp]);
    L(done);
    mov(ptr[rsp], answer);
    mov(rdx, ptr[rsp + 8]);
    mov(rax, ptr[rsp + 16]);
    pop(to);
    add(rsp, 16);
  }

  /// SSE's result replaces its first argument. This puts that in place, and says where the second is afterwards.
  Place overwrite(Place to, Place a, Place b) {
    if (b == to && a != to) copy_vector(spare, std::exchange(b, spare));
    copy_vector(to, a);
    return b;
  }

  void multiply_then_add(bool wide, Place to, Place a, Place b, Place c, Place expiring) {
    const Place product = expiring.is_reg() && expiring != c ? expiring : spare;
    if (!a.is_reg() || b == product) std::swap(a, b);
    encode_native({.opcode = static_cast<uint8_t>(wide ? Opcode::mulpd : Opcode::mulps)},
                  {.result = product, .args = {a, b}});
    link_constant();
    const Instruction addition = {.opcode = static_cast<uint8_t>(wide ? Opcode::addpd : Opcode::addps)};
    encode_native(addition, {.result = to, .args = {c == to ? c : product, c == to ? product : c}});
  }

  void encode_native(const Instruction& instruction, const Placed& placed) {
    const Place to = placed.result;
    auto [a, b, c] = placed.args;
    const auto opcode = static_cast<Opcode>(instruction.opcode);
    const auto immediate = static_cast<uint8_t>(instruction.immediate);
    const int bytes = instruction.bytes, width = instruction.width ? instruction.width : vector_bytes_;
    const auto reg = [&](Place place) -> const Ymm& { return vector(place, width); };
    const auto operand = [&](Place place) -> const Operand& {
      if (place.is_reg()) return reg(place);
      return place.kind == Place::memory && instruction.broadcast ? keep(place, ptr_b)
                                                                  : keep(place, Xbyak::AddressFrame(8 * width));
    };
    // Only a commutative instruction may have the first of two arguments in memory. SSE saves a move by swapping too.
    const bool is_commutative = (instruction.foldable & 1) || instruction.folded == 0;
    if (is_commutative && b.is_reg() && !instruction.destructive && (!a.is_reg() || (is_sse_ && b == to)))
      std::swap(a, b);

    switch (opcode) {
      // clang-format off
#define KILN_CASE(name, call) case Opcode::name: return call;
#define KILN_BINARY(name) KILN_CASE(name, is_sse_ ? name(reg(to), operand(overwrite(to, a, b))) : v##name(reg(to), reg(a), operand(b)))
#define KILN_AVX_BINARY(name) KILN_CASE(name, name(reg(to), reg(a), operand(b)))
#define KILN_BINARY_IMMEDIATE(name) KILN_CASE(name, is_sse_ ? name(reg(to), operand(overwrite(to, a, b)), immediate) \
                                                            : v##name(reg(to), reg(a), operand(b), immediate))
#define KILN_AVX_BINARY_IMMEDIATE(name) KILN_CASE(name, name(reg(to), reg(a), operand(b), immediate))
#define KILN_UNARY(name) KILN_CASE(name, KILN_EITHER(name, reg(to), operand(a)))
#define KILN_AVX_UNARY(name) KILN_CASE(name, name(reg(to), operand(a)))
#define KILN_UNARY_IMMEDIATE(name) KILN_CASE(name, KILN_EITHER(name, reg(to), operand(a), immediate))
#define KILN_AVX_UNARY_IMMEDIATE(name) KILN_CASE(name, name(reg(to), operand(a), immediate))
#define KILN_SHIFT(name) KILN_CASE(name, is_sse_ ? (copy_vector(to, a), name(reg(to), immediate)) : v##name(reg(to), reg(a), immediate))
#define KILN_WIDENING(name) KILN_CASE(name, KILN_EITHER(name, reg(to), any(a, bytes)))
#define KILN_AVX_WIDENING(name) KILN_CASE(name, name(reg(to), any(a, bytes)))
#define KILN_NARROWING(name) KILN_CASE(name, KILN_EITHER(name, vector(to, width / 2), operand(a)))
#define KILN_AVX_NARROWING(name) KILN_CASE(name, name(vector(to, width / 2), reg(a)))
#define KILN_MASK_COMPARISON(name) KILN_CASE(name, name(mask(to), reg(a), operand(b), immediate))
#define KILN_MASK_BINARY(name) KILN_CASE(name, name(mask(to), mask(a), mask(b)))
      KILN_X86_BINARY(KILN_BINARY)
      KILN_X86_AVX_BINARY(KILN_AVX_BINARY)
      KILN_X86_BINARY_IMMEDIATE(KILN_BINARY_IMMEDIATE)
      KILN_X86_AVX_BINARY_IMMEDIATE(KILN_AVX_BINARY_IMMEDIATE)
      KILN_X86_UNARY(KILN_UNARY)
      KILN_X86_AVX_UNARY(KILN_AVX_UNARY)
      KILN_X86_UNARY_IMMEDIATE(KILN_UNARY_IMMEDIATE)
      KILN_X86_AVX_UNARY_IMMEDIATE(KILN_AVX_UNARY_IMMEDIATE)
      KILN_X86_SHIFT(KILN_SHIFT)
      KILN_X86_WIDENING(KILN_WIDENING)
      KILN_X86_AVX_WIDENING(KILN_AVX_WIDENING)
      KILN_X86_NARROWING(KILN_NARROWING)
      KILN_X86_AVX_NARROWING(KILN_AVX_NARROWING)
      KILN_X86_MASK_COMPARISON(KILN_MASK_COMPARISON)
      KILN_X86_MASK_BINARY(KILN_MASK_BINARY)
      // clang-format on
      case Opcode::vcvtps2ph: return vcvtps2ph(vector(to, width / 2), reg(a), 0);
      case Opcode::vpmovdb: return vpmovdb(low(to), reg(a));
      case Opcode::vmaskmovps: return vmaskmovps(reg(to), reg(a), memory(b));
      case Opcode::vblendvps: return vblendvps(reg(to), reg(a), operand(b), reg(c));
      case Opcode::vblendmps: return vblendmps(reg(to) | mask(c), reg(a), operand(b));
      case Opcode::vblendmpd: return vblendmpd(reg(to) | mask(c), reg(a), operand(b));
      case Opcode::vpmovm2d: return vpmovm2d(reg(to), mask(a));
      case Opcode::vpmovd2m: return vpmovd2m(mask(to), reg(a));
      case Opcode::vpdpbusd: return vpdpbusd(reg(to), reg(a), operand(b), vnni_encoding());
      case Opcode::vpdpwssd: return vpdpwssd(reg(to), reg(a), operand(b), vnni_encoding());
      case Opcode::vdpbf16ps: return vdpbf16ps(reg(to), reg(a), operand(b));
      case Opcode::fma_f32:
      case Opcode::fma_f64: {
        const bool wide = opcode == Opcode::fma_f64;
        if (features_.level < Features::avx2) return multiply_then_add(wide, to, a, b, c, placed.expiring);
        if (c == to ? !a.is_reg() : a != to) std::swap(a, b);
        if (c == to) return wide ? vfmadd231pd(reg(to), reg(a), operand(b)) : vfmadd231ps(reg(to), reg(a), operand(b));
        if (b.is_reg())
          return wide ? vfmadd213pd(reg(to), reg(b), operand(c)) : vfmadd213ps(reg(to), reg(b), operand(c));
        return wide ? vfmadd132pd(reg(to), reg(c), operand(b)) : vfmadd132ps(reg(to), reg(c), operand(b));
      }
      default: return encode_move(opcode, placed, bytes, immediate);
    }
  }

  Xbyak::PreferredEncoding vnni_encoding() const {
    return features_.level == Features::avx512 ? Xbyak::EvexEncoding : Xbyak::VexEncoding;
  }

  /// Moves parts of vectors.
  void encode_move(Opcode opcode, const Placed& placed, int bytes, uint8_t index) {
    const Place to = placed.result, a = placed.args[0], b = placed.args[1];
    const bool is_avx512 = features_.level == Features::avx512;
    const auto zmm = [&](Place place) { return Xbyak::Zmm(place.number); };
    switch (opcode) {
      case Opcode::load_masked: {
        const Xmm masked = vector(to, bytes) | mask(a) | T_z;
        return bytes % 4 ? vmovdqu8(masked, memory(b)) : vmovups(masked, memory(b));
      }
      case Opcode::store_masked: {
        const Xbyak::Address masked = memory(placed.address) | mask(b);
        return bytes % 4 ? vmovdqu8(masked, vector(a, bytes)) : vmovups(masked, vector(a, bytes));
      }
      case Opcode::insert_part:
        if (!is_avx512) return vinsertf128(whole(to), whole(a), any(b, 16), index);
        return bytes == 16 ? vinsertf32x4(whole(to), whole(a), any(b, 16), index)
                           : vinsertf32x8(zmm(to), zmm(a), any(b, 32), index);
      case Opcode::extract_part:
        if (!is_avx512) return vextractf128(low(to), whole(a), index);
        return bytes == 16 ? vextractf32x4(low(to), whole(a), index) : vextractf32x8(vector(to, 32), zmm(a), index);
      case Opcode::from_scalar: return KILN_EITHER(movq, low(to), scalar(a));
      case Opcode::to_scalar:
        KILN_EITHER(movq, scalar(to), low(a));
        if (bytes == 4) movsxd(scalar(to), scalar(to).cvt32());
        return;
      case Opcode::insert:
        if (is_sse_) copy_vector(to, a);
        if (bytes == 1) return is_sse_ ? pinsrb(low(to), memory(b), index) : vpinsrb(low(to), low(a), memory(b), index);
        if (bytes == 2) return is_sse_ ? pinsrw(low(to), memory(b), index) : vpinsrw(low(to), low(a), memory(b), index);
        if (bytes == 4) return is_sse_ ? pinsrd(low(to), memory(b), index) : vpinsrd(low(to), low(a), memory(b), index);
        return is_sse_ ? movhps(low(to), memory(b)) : vmovhps(low(to), low(a), memory(b));
      default:
        if (bytes == 1) return KILN_EITHER(pextrb, memory(placed.address), low(a), index);
        if (bytes == 2) return KILN_EITHER(pextrw, memory(placed.address), low(a), index);
        if (bytes == 4) return KILN_EITHER(pextrd, memory(placed.address), low(a), index);
        return KILN_EITHER(movhps, memory(placed.address), low(a));
    }
  }

  static constexpr int32_t placeholder = 0x12345678;

  const vir::Function& function_;
  const Features features_;
  const bool is_sse_;
  const int vector_bytes_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::vector<int> constants_;     // Virtual registers, in the pool's order.
  std::vector<int> pool_indices_;  // By virtual register.
  std::vector<Link> links_;
  int pending_constant_ = -1;
  bool needs_fence_ = false, uses_tiles_ = false;
  std::array<Reg64, scalar_registers> scalars_;
  Xbyak::Address kept_ = ptr[rax];
};

}  // namespace

vir::MachineCode emit(const vir::Function& function, const vir::Allocation& allocation, const Features& features) {
  const size_t capacity =
      (allocation.code.size() + allocation.frame_bytes / page_bytes) * longest_sequence + longest_entry_and_exit;
  const auto buffer = std::make_unique_for_overwrite<uint8_t[]>(capacity);
  return Emitter(function, features, buffer.get(), capacity).run(allocation);
}

}  // namespace kiln::cpu::x86

#endif
