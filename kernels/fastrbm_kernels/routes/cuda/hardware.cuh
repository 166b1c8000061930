// Everything that only a GPU can do. The tests define this guard themselves and supply a CPU version,
// so the other files must stay plain C++. No toolkit header is included: NVRTC may have none.
#ifndef FASTRBM_HARDWARE
#define FASTRBM_HARDWARE

#define DEVICE __device__ __forceinline__
#if CLUSTER_BLOCKS > 1
#define KERNEL extern "C" __global__ void __cluster_dims__(CLUSTER_BLOCKS, 1, 1) __launch_bounds__(THREADS, 1)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#endif

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }

DEVICE void* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }
DEVICE unsigned lanes_where(bool condition) { return __ballot_sync(~0u, condition); }

// store_in_block writes to the same place in the shared memory of any block of the cluster.
#if CLUSTER_BLOCKS > 1
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release;\n\tbarrier.cluster.wait.acquire;" ::: "memory");
}

DEVICE unsigned cluster_address(int block, const float* place) {
  unsigned address = __cvta_generic_to_shared(place);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

DEVICE void store_in_block(int block, float* place, float value) {
  asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(cluster_address(block, place)), "f"(value) : "memory");
}

DEVICE void store_in_block(int block, float* place, const float (&values)[4]) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(cluster_address(block, place)),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}
#else  // a lone block uses no cluster instruction, so it also runs on cards older than sm_90
DEVICE void sync_cluster() { sync_block(); }
DEVICE void store_in_block(int, float* place, float value) { *place = value; }
DEVICE void store_in_block(int, float* place, const float (&values)[4]) {
  *reinterpret_cast<float4*>(place) = {values[0], values[1], values[2], values[3]};
}
#endif

// Global words that other blocks watch. Each word is atomic by itself and orders nothing else.
DEVICE void publish(unsigned* place, unsigned word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(place), "r"(word) : "memory");
}

DEVICE void publish(unsigned long long* place, unsigned long long word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(place), "l"(word) : "memory");
}

DEVICE unsigned long long peek(const unsigned long long* place) {
  unsigned long long word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(place) : "memory");
  return word;
}

DEVICE void peek_four(const unsigned* place, unsigned* words) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(place)
               : "memory");
}

// How many callers came earlier. What they did before calling is complete.
DEVICE unsigned take_ticket(unsigned* counter) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(counter) : "memory");
  return earlier;
}

// Adds one. Whoever then reads the counter with count_arrivals sees all that the caller had written or seen.
DEVICE void add_arrival(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE unsigned count_arrivals(const unsigned* counter) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Called after a poll that failed. A GPU runs other warps unasked.
DEVICE void let_others_run() {}

// Ends the launch with an error.
DEVICE void trap() { asm volatile("trap;"); }

// Starts copying 16 bytes from global to shared memory, past the L1 cache.
DEVICE void start_copy(void* to, const void* from) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit numbers from shared memory. Lane i names row i % 8 of matrix i / 8.
template <bool TRANSPOSED>
DEVICE void load_matrices(unsigned (&pairs)[4], const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
}

// sums (16 x 8, fp32) += a (16 x 16) times b (16 x 8), each spread over the warp.
#define MULTIPLY(TYPE)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "    \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
DEVICE void multiply_halves(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { MULTIPLY("f16"); }
DEVICE void multiply_bfloats(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { MULTIPLY("bf16"); }
#undef MULTIPLY

DEVICE unsigned pack_halves(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE unsigned pack_bfloats(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE float bits_to_float(unsigned bits) { return __uint_as_float(bits); }
DEVICE unsigned float_to_bits(float value) { return __float_as_uint(value); }

DEVICE float fast_exp2(float power) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
  return value;
}

DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Hides a 32-bit value from the optimiser, which would otherwise compute all that is derived from it ahead of the
// loops and hold it in registers.
template <class Word>
DEVICE Word opaque(Word word) {
  asm volatile("" : "+r"(word));
  return word;
}

#endif
