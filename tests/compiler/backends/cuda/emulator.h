// CUDA's execution model on one CPU thread. A kernel with a barrier becomes a coroutine: each thread
// of a block runs up to its next barrier, and then the next thread does.
#include <coroutine>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() co_yield __LINE__
#define isnan __builtin_isnan

// Declared here because <cmath> takes longer to compile than most kernels.
#define UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(sin)
UNARY(cos) UNARY(atan) UNARY(erf) UNARY(rint)
extern "C" double pow(double, double);
extern "C" float powf(float, float);

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

static inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

static inline int atomicAdd(int *place, int value) { return (*place += value) - value; }

struct Thread {
  struct promise_type {
    int waits_at = 0;  // the line of its barrier, or 0 once it has ended
    Thread get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    std::suspend_always yield_value(int line) { waits_at = line; return {}; }
    void return_void() { waits_at = 0; }
    void unhandled_exception() {}
  };
  std::coroutine_handle<promise_type> handle;
};

// The driver passes each parameter as its bytes.
struct Word {
  unsigned long long bits;
  template <class T> operator T() const { return __builtin_bit_cast(T, bits); }
};

struct Launch { unsigned blocks_x, blocks_y, threads, backwards; };

// CuPy compiles with -ftz=true, which flushes denormals to zero in float, but not in double.
struct Flushing {
#if defined(__x86_64__)
  const unsigned before = __builtin_ia32_stmxcsr();
  explicit Flushing(bool on) { __builtin_ia32_ldmxcsr(on ? before | 0x8040 : before); }
  ~Flushing() { __builtin_ia32_ldmxcsr(before); }
#else
  const unsigned before = __builtin_aarch64_get_fpcr();
  explicit Flushing(bool on) { __builtin_aarch64_set_fpcr(on ? before | 1 << 24 : before); }
  ~Flushing() { __builtin_aarch64_set_fpcr(before); }
#endif
};

static unsigned in_turn(const Launch *launch, unsigned k, unsigned count) {
  return launch->backwards ? count - 1 - k : k;
}

static int run_block(const Launch *launch, void (*kernel)(const Word *), const Word *words) {
  for (unsigned k = 0; k < launch->threads; k++) {
    threadIdx.x = in_turn(launch, k, launch->threads);
    kernel(words);
  }
  return 0;
}

// Gives the line of a barrier that only some of the threads reach, or 0.
static int run_block(const Launch *launch, Thread (*kernel)(const Word *), const Word *words) {
  static Thread threads[1024];
  for (unsigned k = 0; k < launch->threads; k++) threads[k] = kernel(words);
  int line, fault = 0;
  do {
    for (unsigned k = 0; k < launch->threads; k++) {
      threadIdx.x = in_turn(launch, k, launch->threads);
      threads[threadIdx.x].handle.resume();
      const int reached = threads[threadIdx.x].handle.promise().waits_at;
      if (k && reached != line) fault = reached ? reached : line;
      line = reached;
    }
  } while (line && !fault);
  for (unsigned k = 0; k < launch->threads; k++) threads[k].handle.destroy();
  return fault;
}

template <class Result>
static int run_grid(const Launch *launch, Result (*kernel)(const Word *), const Word *words) {
  gridDim = {launch->blocks_x, launch->blocks_y};
  blockDim = {launch->threads, 1};
  const unsigned blocks = gridDim.x * gridDim.y;
  for (unsigned k = 0; k < blocks; k++) {
    const unsigned block = in_turn(launch, k, blocks);
    blockIdx = {block % gridDim.x, block / gridDim.x};
    if (const int fault = run_block(launch, kernel, words)) return fault;
  }
  return 0;
}
