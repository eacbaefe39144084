// Brings boxes of an image's pixels into scratch, with channels last and with zeros for the padding.
#pragma once

#include "cpu/kernels/loops.hpp"

namespace kiln::cpu {

/// Edges and tails have kernels of their own, which are made as they are met, and found again by their sizes.
template <class Made>
class MadeWhenMet {
 public:
  template <class Make>
  std::shared_ptr<const Made> get(const Dims& sizes, const Dims& more, const Make& make) const {
    Key key;
    const auto entry = cache_.get(key << sizes << more, [&] { return std::make_shared<const Entry>(Entry{make()}); });
    return {entry, &entry->made};
  }

 private:
  struct Entry {
    Made made;
    static size_t bytes() { return 16 << 10; }
  };
  mutable Cache<Entry> cache_{16 << 20};
};

/// Pixels have the axes of the images and then the spatial ones.
class ImageStage {
 public:
  /// Boxes take every `steps`-th pixel, and have these extents at most. A pixel takes `pitch` elements of `type`.
  /// With a pitch of 0 nothing is copied: boxes are read where they lie.
  ImageStage(const ops::Source& source, const Dims& steps, const Dims& extents, int64_t pitch, DType type);

  const DType dtype;  ///< Of a staged box, like its strides.
  const Dims strides;
  const int64_t bytes;

  struct Box {
    Pointer origin;  ///< Of its first pixel, which may lie outside the image.
    int64_t channels;
    Dims extents, first, inside;  ///< The last two give the part that lies in the image.
  };
  /// `data` is the address of the first of the channels.
  Box locate(Pointer data, int64_t channels, const Dims& start, const Dims& extents) const;
  /// Returns where the box is to be read. `last` is the box that the place holds, if any: its zeros may still serve.
  Pointer stage(const Box& box, const Box* last, Pointer place) const;

  /// Covers a box with columns of memory, each `fetched_lines` wide, for a kernel to prefetch row by row.
  static constexpr int64_t fetched_lines = 4;
  struct Column {
    Pointer start;
    int64_t rows, step;
  };
  /// A fixed count of them, since tasks don't allocate. The rest of a box goes unfetched.
  struct Columns {
    std::array<Column, 96> list;
    size_t count = 0;
  };
  void add_columns(const Box& box, Columns& columns) const;

 private:
  Pointer first_inside(const Box& box) const { return box.origin + offset_of(box.first, step_bytes_); }

  const ops::Source source_;

  const Dims steps_;
  Dims step_bytes_;
  MadeWhenMet<Copier> copiers_;
};

}  // namespace kiln::cpu
