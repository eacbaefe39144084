// Encodes allocated AVX2 code for the System V calling convention.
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
/// The most bytes that one placed instruction, or the entry and exit together, can take.
constexpr size_t longest_sequence = 96;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

class Emitter : Xbyak::CodeGenerator {
 public:
  Emitter(const vir::Function& function, uint8_t* buffer, size_t capacity)
      : CodeGenerator(capacity, buffer), function_(function), pool_indices_(function.values.size(), -1) {
    for (int i = 0; i < scalar_registers; ++i) scalars_[i] = Reg64(scalar_order[i]);
    for (int i = 0; i < vector_registers; ++i) {
      wholes_[i] = Ymm(i);
      halves_[i] = Xmm(i);
    }
    links_.reserve(256);
  }

  vir::MachineCode run(const vir::Allocation& allocation) {
    const auto frame = static_cast<uint32_t>(round_up(allocation.frame_bytes, 8));
    for (int i = first_preserved; i < allocation.scalar_registers; ++i) push(scalars_[i]);
    if (frame) {
      mov(rax, rsp);
      sub(rsp, frame + 8);
      and_(rsp, -vir::max_vector_bytes);
      mov(ptr[rsp + frame], rax);
    }
    for (const Placed& placed : allocation.code) {
      encode(placed);
      if (pending_constant_ >= 0) link_constant();
    }
    if (needs_fence_) sfence();
    if (frame) mov(rsp, ptr[rsp + frame]);
    for (int i = allocation.scalar_registers - 1; i >= first_preserved; --i) pop(scalars_[i]);
    vzeroupper();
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
  const Ymm& whole(Place place) const { return wholes_[place.number]; }
  const Xmm& half(Place place) const { return halves_[place.number]; }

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
  const Operand& any_whole(Place place) { return place.is_reg() ? whole(place) : keep(place, yword); }
  const Operand& any_half(Place place) { return place.is_reg() ? half(place) : keep(place, ptr); }
  const Operand& any_scalar(Place place) { return place.is_reg() ? scalar(place) : keep(place, qword); }

  void link_constant() {
    const int id = std::exchange(pending_constant_, -1);
    if (pool_indices_[id] < 0) {
      pool_indices_[id] = static_cast<int>(constants_.size());
      constants_.push_back(id);
    }
    links_.push_back({static_cast<int>(getSize()), pool_indices_[id]});
  }

  vir::MachineCode with_constants() {
    const size_t pool = round_up(getSize(), vir::MachineCode::alignment);

    vir::MachineCode code = {std::vector<uint8_t>(pool + constants_.size() * vector_bytes), getSize()};
    std::memcpy(code.bytes.data(), getCode(), getSize());
    for (const Link& link : links_) {
      // The displacement ends its instruction, or is followed by one byte of immediate.
      uint8_t* field = &code.bytes[link.instruction_end - 4];
      if (std::memcmp(field, &placeholder, 4) != 0) --field;
      const int32_t distance = static_cast<int>(pool) + vector_bytes * link.constant - link.instruction_end;
      std::memcpy(field, &distance, 4);
    }
    for (size_t i = 0; i < constants_.size(); ++i)
      std::memcpy(&code.bytes[pool + i * vector_bytes], function_.bytes_of({constants_[i]}).data(), vector_bytes);
    return code;
  }

  void encode(const Placed& placed) {
    const Place to = placed.result, a = placed.args[0];
    if (!placed.instruction) return placed.vector ? copy_vector(to, a) : copy_scalar(to, a);
    const Instruction& instruction = *placed.instruction;
    switch (instruction.code) {
      case Code::native: return encode_native(instruction, placed);
      case Code::scalar_op: return encode_scalar(instruction, scalar(to), a, placed.args[1]);
      case Code::load_scalar:
        return instruction.type == s64 ? mov(scalar(to), memory(placed.address))
                                       : movsxd(scalar(to), memory(placed.address, dword));
      case Code::prefetch:
        return instruction.immediate == 1 ? prefetcht0(memory(placed.address)) : prefetcht1(memory(placed.address));
      case Code::load: return load(to, memory(placed.address), instruction.bytes);
      case Code::store: return store(memory(placed.address), a, instruction.bytes);
      case Code::store_streaming: needs_fence_ = true; return vmovntps(memory(placed.address), whole(a));
      case Code::end: return close_block(a);
      default: return open_block(instruction, a);
    }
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
    if (!to.is_reg()) return vmovaps(memory(to), whole(from));
    if (from.is_reg()) return vmovaps(whole(to), whole(from));
    const bool is_zero =
        from.kind == Place::constant && function_.is_constant({from.offset}) && function_[{from.offset}].bits == 0;
    if (is_zero)
      vxorps(half(to), half(to), half(to));
    else
      vmovups(whole(to), memory(from));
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

  void load(Place to, const Xbyak::Address& from, int bytes) {
    if (bytes == 4)
      vmovss(half(to), from);
    else if (bytes == 8)
      vmovsd(half(to), from);
    else if (bytes == 16)
      vmovups(half(to), from);
    else
      vmovups(whole(to), from);
  }

  void store(const Xbyak::Address& to, Place from, int bytes) {
    if (bytes == 4)
      vmovss(to, half(from));
    else if (bytes == 8)
      vmovsd(to, half(from));
    else if (bytes == 16)
      vmovups(to, half(from));
    else
      vmovups(to, whole(from));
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

  void multiply_add(bool wide, Place to, Place a, Place b, Place c) {
    if (c == to) {
      if (!a.is_reg()) std::swap(a, b);
      return wide ? vfmadd231pd(whole(to), whole(a), any_whole(b)) : vfmadd231ps(whole(to), whole(a), any_whole(b));
    }
    if (a != to) std::swap(a, b);
    if (b.is_reg())
      return wide ? vfmadd213pd(whole(to), whole(b), any_whole(c)) : vfmadd213ps(whole(to), whole(b), any_whole(c));
    return wide ? vfmadd132pd(whole(to), whole(c), any_whole(b)) : vfmadd132ps(whole(to), whole(c), any_whole(b));
  }

  void encode_native(const Instruction& instruction, const Placed& placed) {
    const Place to = placed.result;
    Place a = placed.args[0], b = placed.args[1];
    const auto immediate = static_cast<uint8_t>(instruction.immediate);
    const int bytes = instruction.bytes;
    // Only a commutative instruction has the first of its two arguments in memory.
    if (!a.is_reg() && b.is_reg() && !instruction.destructive) std::swap(a, b);

    switch (static_cast<Opcode>(instruction.opcode)) {
      // clang-format off
#define KILN_BINARY(name) case Opcode::name: return name(whole(to), whole(a), any_whole(b));
#define KILN_BINARY_IMMEDIATE(name) case Opcode::name: return name(whole(to), whole(a), any_whole(b), immediate);
#define KILN_UNARY(name) case Opcode::name: return name(whole(to), any_whole(a));
#define KILN_UNARY_IMMEDIATE(name) case Opcode::name: return name(whole(to), any_whole(a), immediate);
#define KILN_WIDENING(name) case Opcode::name: return name(whole(to), any_half(a));
      KILN_X86_BINARY(KILN_BINARY)
      KILN_X86_BINARY_IMMEDIATE(KILN_BINARY_IMMEDIATE)
      KILN_X86_UNARY(KILN_UNARY)
      KILN_X86_UNARY_IMMEDIATE(KILN_UNARY_IMMEDIATE)
      KILN_X86_WIDENING(KILN_WIDENING)
      // clang-format on
      case Opcode::vcvtpd2ps: return vcvtpd2ps(half(to), any_whole(a));
      case Opcode::vcvttpd2dq: return vcvttpd2dq(half(to), any_whole(a));
      case Opcode::vcvtps2ph: return vcvtps2ph(half(to), whole(a), 0);
      case Opcode::vextractf128: return vextractf128(half(to), whole(a), immediate);
      case Opcode::vinsertf128: return vinsertf128(whole(to), whole(a), any_half(b), immediate);
      case Opcode::vmaskmovps: return vmaskmovps(whole(to), whole(a), memory(b));
      case Opcode::vblendvps: return vblendvps(whole(to), whole(a), any_whole(b), whole(placed.args[2]));
      case Opcode::fma_f32: return multiply_add(false, to, a, b, placed.args[2]);
      case Opcode::fma_f64: return multiply_add(true, to, a, b, placed.args[2]);
      case Opcode::from_scalar: return vmovq(half(to), scalar(a));
      case Opcode::to_scalar:
        vmovq(scalar(to), half(a));
        if (bytes == 4) movsxd(scalar(to), scalar(to).cvt32());
        return;
      case Opcode::insert:
        if (bytes == 1) return vpinsrb(half(to), half(a), memory(b), immediate);
        if (bytes == 2) return vpinsrw(half(to), half(a), memory(b), immediate);
        return vpinsrd(half(to), half(a), memory(b), immediate);
      case Opcode::extract:
        if (bytes == 1) return vpextrb(memory(placed.address), half(a), immediate);
        if (bytes == 2) return vpextrw(memory(placed.address), half(a), immediate);
        if (bytes == 4) return vpextrd(memory(placed.address), half(a), immediate);
        return vmovhps(memory(placed.address), half(a));
    }
  }

  static constexpr int32_t placeholder = 0x12345678;

  const vir::Function& function_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::vector<int> constants_;     // Virtual registers, in the pool's order.
  std::vector<int> pool_indices_;  // By virtual register.
  std::vector<Link> links_;
  int pending_constant_ = -1;
  bool needs_fence_ = false;
  std::array<Reg64, scalar_registers> scalars_;
  std::array<Ymm, vector_registers> wholes_;
  std::array<Xmm, vector_registers> halves_;
  Xbyak::Address kept_ = ptr[rax];
};

}  // namespace

vir::MachineCode emit(const vir::Function& function, const vir::Allocation& allocation) {
  const size_t capacity = (allocation.code.size() + 1) * longest_sequence;
  const auto buffer = std::make_unique_for_overwrite<uint8_t[]>(capacity);
  return Emitter(function, buffer.get(), capacity).run(allocation);
}

}  // namespace kiln::cpu::x86

#endif
