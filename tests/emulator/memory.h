// Device memory. Every allocation lies between guards, and has a number that is never used again.

constexpr size_t PAGE = 4096;
constexpr unsigned char UNWRITTEN = 0xA5;

struct allocation {
  unsigned char *mapping;
  size_t mapped, size;
  long number;
  bool is_workspace;
};
static std::map<uint64_t, allocation> allocations;

static void check_guards(uint64_t address, const allocation &block) {
  unsigned char *first = (unsigned char *)address, *end = block.mapping + block.mapped - PAGE;
  for (unsigned char *at = block.mapping + PAGE; at < end; at++) {
    if (at == first) at += block.size;
    if (at < end && *at != UNWRITTEN) return emulated_fault("a write outside an allocation");
  }
}

// The memory ends within 16 bytes of a page that cannot be read, so a stray read crashes.
static uint64_t allocate(size_t size) {
  static long made;
  size_t usable = (size + 2 * PAGE - 1) / PAGE * PAGE, mapped = usable + 2 * PAGE;
  auto *mapping = (unsigned char *)mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(mapping + PAGE, usable, PROT_READ | PROT_WRITE);
  memset(mapping + PAGE, UNWRITTEN, usable);
  uint64_t address = (uint64_t)(mapping + PAGE + usable - (size + 15) / 16 * 16);
  allocations[address] = {mapping, mapped, size, ++made};
  return address;
}

static void discard(uint64_t address) {
  auto found = allocations.find(address);
  if (found == allocations.end()) return emulated_fault("memory that is freed twice");
  munmap(found->second.mapping, found->second.mapped);
  allocations.erase(found);
}

// Returns the number of the allocation that a word points into, or 0.
static long allocation_at(uint64_t word) {
  auto found = allocations.upper_bound(word);
  if (found == allocations.begin()) return 0;
  --found;
  return word - found->first < found->second.size ? found->second.number : 0;
}

// Wraps work so that it faults if it runs after any memory that these words name was freed. By then
// a pool would have given that memory to someone else.
static std::function<void()> touching(const std::vector<uint64_t> &words, std::function<void()> work) {
  std::vector<long> numbers;
  for (uint64_t word : words) numbers.push_back(allocation_at(word));
  return [=] {
    for (size_t place = 0; place < words.size(); place++)
      if (numbers[place] && allocation_at(words[place]) != numbers[place])
        return emulated_fault("work on memory that was freed");
    work();
  };
}

// A kernel must leave a workspace's start zero, and may rely on nothing in the rest.
constexpr size_t ZEROED = 1 << 16, POISON = 1 << 22;

// The rest maps a file of poison, so that dropping the pages that were written restores it.
static void make_workspace(uint64_t address) {
  static const int poison = [] {
    int file = memfd_create("poison", MFD_CLOEXEC);
    return write(file, std::string(POISON, UNWRITTEN).data(), POISON), file;
  }();
  allocation &block = allocations.at(address);
  block.is_workspace = true;
  for (size_t at = ZEROED; at < block.size; at += POISON)
    mmap((char *)address + at, std::min(POISON, block.size - at), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, poison, 0);
}

static void check_workspace(uint64_t word) {
  static const char zeros[ZEROED] = {};
  auto found = allocations.find(word);
  if (found == allocations.end() || !found->second.is_workspace) return;
  if (memcmp((void *)word, zeros, ZEROED)) emulated_fault("a workspace that is not left zero"), memset((void *)word, 0, ZEROED);
  madvise((char *)word + ZEROED, found->second.size - ZEROED, MADV_DONTNEED);
}
