// Streams, events and captures. Work runs as it is queued, unless its stream is paused or waits for
// one that is; it then runs when a test resumes the stream, or when the host waits for it.
// No stream is ordered with the default one, as none of XLA's or torch's is.

constexpr int NOT_IN_A_CAPTURE = 900, CAPTURE_SPOILT = 901, ISOLATION = 905, IMPLICIT = 906;
constexpr int GLOBAL = 0, RELAXED = 2;

struct stream;
struct graph {
  long id;
  int mode;
  pthread_t thread;
  bool is_spoilt;
  std::vector<std::function<void()>> nodes;
  // What goes with the last copy of the graph: user objects and its own allocations.
  std::vector<std::shared_ptr<void>> owned;
};
struct event {
  stream *in;
  long place, capture;
};
struct task {
  std::function<void()> work;
  event after;
};
struct stream {
  std::deque<task> waiting;
  long queued, done;
  bool is_paused, is_blocking, is_destroyed;
  graph *capture;
};

// Never destroyed, since work that is left at exit must not be undone.
static auto &streams = *new std::map<long, stream>;
static thread_local int capture_mode = GLOBAL;

static stream &stream_of(void *handle) {
  stream &found = streams[(long)handle == 1 ? 0 : (long)handle];
  if (found.is_destroyed) emulated_fault("a stream that was destroyed");
  return found;
}

static bool has_passed(const event &point) { return !point.in || point.in->done >= point.place; }

static void run_until(event point) {
  while (!has_passed(point)) {
    run_until(point.in->waiting.front().after);
    task next = std::move(point.in->waiting.front());
    point.in->waiting.pop_front(), point.in->done++;
    if (next.work) next.work();
  }
}

static void run_what_can_run() {
  for (bool moved = true; std::exchange(moved, false);)
    for (auto &[_, each] : streams)
      while (!each.is_paused && !each.waiting.empty() && has_passed(each.waiting.front().after))
        run_until({&each, each.done + 1}), moved = true;
}

static int spoil(graph *capture, int status) { return capture->is_spoilt = true, status; }

// Ends each capture that `is_hit` picks.
template <typename Pick> static int spoil_each(int status, Pick is_hit) {
  int result = 0;
  for (auto &[_, each] : streams)
    if (each.capture && is_hit(each)) result = spoil(each.capture, status);
  return result;
}

// For what the driver's manual calls a potentially unsafe call, by the rules of its capture modes.
static int unsafe() {
  return spoil_each(NOT_IN_A_CAPTURE, [](stream &each) {
    if (capture_mode == RELAXED || each.capture->mode == RELAXED) return false;
    return each.capture->thread == pthread_self() || (capture_mode == GLOBAL && each.capture->mode == GLOBAL);
  });
}

// The default stream cannot be used while a blocking one is captured.
static int check_usable(stream &chosen) {
  if (chosen.capture) return chosen.capture->is_spoilt ? CAPTURE_SPOILT : 0;
  return &chosen != &streams[0] ? 0 : spoil_each(IMPLICIT, [](stream &each) { return each.is_blocking; });
}

static int enqueue(void *handle, std::function<void()> work, event after = {}) {
  stream &chosen = stream_of(handle);
  if (int status = check_usable(chosen)) return status;
  if (chosen.capture) return chosen.capture->nodes.push_back(work), 0;
  chosen.waiting.push_back({work, after}), chosen.queued++;
  return run_what_can_run(), 0;
}

static int wait_for(void *handle) {
  stream &chosen = stream_of(handle);
  if (chosen.capture) return spoil(chosen.capture, NOT_IN_A_CAPTURE);
  if (int status = unsafe() ?: check_usable(chosen)) return status;
  return run_until({&chosen, chosen.queued}), run_what_can_run(), 0;
}

static int wait_for_all() {
  if (int status = spoil_each(NOT_IN_A_CAPTURE, [](stream &) { return true; })) return status;
  for (auto &[_, each] : streams) run_until({&each, each.queued});
  return 0;
}
