// Lets a tensor take the very block that another of its size has freed.
//
// glibc looks for an aligned block only among the holes that are larger than the request.
// So a training loop's holes never fit again, and the heap grows to twice what it holds. A plain
// malloc does find such a hole, which is still aligned. Every block stays one that `free` takes.
#include <c10/core/CPUAllocator.h>
#include <malloc.h>

namespace {

constexpr size_t kAlignment = 64, kHeader = sizeof(size_t), kSmallest = 32 << 10;

struct Reusing final : c10::Allocator {
  c10::Allocator *usual = c10::GetDefaultCPUAllocator();

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kSmallest || bytes > PTRDIFF_MAX || c10::memoryProfilingEnabled()) return usual->allocate(bytes);
    // With its header a block is whole cache lines, so what is left of a larger hole is aligned too.
    size_t whole = (bytes + kHeader + kAlignment - 1) / kAlignment * kAlignment - kHeader;
    void *block = malloc(whole);
    if (block && reinterpret_cast<uintptr_t>(block) % kAlignment == 0)
      return {block, block, usual->raw_deleter(), c10::Device(c10::DeviceType::CPU)};
    free(block);
    return usual->allocate(block ? whole : bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return usual->raw_deleter(); }

  void copy_data(void *to, const void *from, size_t bytes) const override { usual->copy_data(to, from, bytes); }
};

// Never destroyed: a tensor keeps a pointer to its allocator.
Reusing *reusing = new Reusing;

// Some builds of PyTorch have an allocator of their own inside.
bool uses_malloc() {
  auto held = [] { auto now = mallinfo2(); return now.uordblks + now.hblkhd; };
  size_t before = held();
  c10::DataPtr probe = reusing->usual->allocate(1 << 20);
  return held() - before - (1 << 20) < 8192;
}

}  // namespace

// Neither replaces an allocator that someone else has set.
extern "C" void install() {
  static bool can = uses_malloc();
  if (can && c10::GetCPUAllocator() == reusing->usual) c10::SetCPUAllocator(reusing);
}

extern "C" void uninstall() {
  if (c10::GetCPUAllocator() == reusing) c10::SetCPUAllocator(reusing->usual);
}
