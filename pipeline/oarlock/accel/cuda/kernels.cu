// Every array is contiguous. `kernels.py` launches these.

typedef long long Long;

__device__ inline Long thread() { return (Long)blockIdx.x * blockDim.x + threadIdx.x; }

// Adam. A block takes one chunk, which is a run of one tensor's weights. Sums are taken in a fixed
// order, without atomics, so that all ranks get the same bytes.

struct Chunk { Long tensor, in_tensor, in_buffer, length; };
struct Step { const float* gradient; double rate, averaging; };

extern "C" __global__ void sum_squares(const Chunk* chunks, const Step* steps, float* sums) {
    Chunk chunk = chunks[blockIdx.x];
    const float* gradient = steps[chunk.tensor].gradient;
    float sum = 0;
    for (Long at = threadIdx.x; gradient && at < chunk.length; at += blockDim.x) {
        float value = gradient[chunk.in_tensor + at];
        sum += value * value;
    }
    sums[thread()] = sum;
}

extern "C" __global__ void find_clipping(
    const float* sums, const Long* first_chunks, Long tensors, float limit, float* clipping
) {
    Long tensor = thread();
    if (tensor >= tensors) return;
    double sum = 0;
    for (Long at = first_chunks[tensor]; at < first_chunks[tensor + 1]; at++) sum += sums[at];
    float norm = sqrtf((float)sum);
    clipping[tensor] = limit > 0 && norm >= limit ? limit / norm : 1.0f;
}

extern "C" __global__ void adam(
    const Chunk* chunks, const Step* steps, const float* clipping, float* buffer, Long size,
    float rest1, float rest2, float eps, float decay
) {
    Chunk chunk = chunks[blockIdx.x];
    Step step = steps[chunk.tensor];
    float clip = clipping[chunk.tensor], rate = step.rate, averaging = step.averaging;
    float *weights = buffer + chunk.in_buffer, *mom1 = weights + size, *mom2 = mom1 + size;
    for (Long at = threadIdx.x; step.gradient && at < chunk.length; at += blockDim.x) {
        float value = step.gradient[chunk.in_tensor + at] * clip;
        float mean = mom1[at] + rest1 * (value - mom1[at]);
        float square = mom2[at] + rest2 * (value * value - mom2[at]);
        float moved = weights[at] - rate * mean / (sqrtf(square) + eps);
        moved -= decay * moved;
        mom1[at] = mean, mom2[at] = square, weights[at] = moved;
        if (averaging > 0) mom2[size + at] -= averaging * (mom2[size + at] - moved);
    }
}

// Dropout, with the hash of `shared/masks.py`. The same call serves the backprop.

__device__ inline unsigned mixed(unsigned value) {
    value = (value ^ (value >> 16)) * 0x85EBCA6Bu;
    value = (value ^ (value >> 13)) * 0xC2B2AE35u;
    return value ^ (value >> 16);
}

extern "C" __global__ void drop(
    const float* values, Long size, Long seed, Long threshold, float kept, float* output
) {
    Long at = thread();
    if (at >= size) return;
    unsigned lot = mixed(mixed((unsigned)at + (unsigned)seed) ^ (unsigned)(seed >> 32));
    output[at] = lot >= threshold ? values[at] * kept : 0.0f;
}

// One hash table's columns, from `left` on, of vectors that are `stride` wide. A word has four rows.

extern "C" __global__ void look_up(
    const float* table, const int* rows, Long words, Long width, Long left, Long stride,
    float* vectors
) {
    Long word = thread() / width, unit = thread() % width;
    if (word >= words) return;
    float sum = 0;
    for (int key = 0; key < 4; key++) sum += table[rows[4 * word + key] * width + unit];
    vectors[word * stride + left + unit] = sum;
}

extern "C" __global__ void backprop_look_up(
    float* d_table, const int* rows, Long words, Long width, Long left, Long stride,
    const float* d_vectors
) {
    Long word = thread() / width, unit = thread() % width;
    if (word >= words) return;
    float value = d_vectors[word * stride + left + unit];
    for (int key = 0; key < 4; key++) atomicAdd(d_table + rows[4 * word + key] * width + unit, value);
}

// Maxout with layer norm, from the matrix product on. A thread takes one row.

extern "C" __global__ void normalise_best(
    const float* products, const float* bias, const float* gain, const float* shift, Long rows,
    Long width, Long pieces, unsigned char* which, float* normed, float* scales, float* output
) {
    Long row = thread(), first = row * width;
    if (row >= rows) return;
    float sum = 0, squares = 0;
    for (Long unit = 0; unit < width; unit++) {
        float top = 0;
        for (Long piece = 0; piece < pieces; piece++) {
            float value = products[(first + unit) * pieces + piece] + bias[unit * pieces + piece];
            if (piece == 0 || value > top) top = value, which[first + unit] = piece;
        }
        sum += normed[first + unit] = top;
    }
    float mean = sum / width;
    for (Long at = first; at < first + width; at++) squares += (normed[at] - mean) * (normed[at] - mean);
    float scale = scales[row] = 1 / sqrtf(squares / width + 1e-8f);
    for (Long unit = 0; unit < width; unit++) {
        float value = normed[first + unit] = (normed[first + unit] - mean) * scale;
        output[first + unit] = value * gain[unit] + shift[unit];
    }
}

extern "C" __global__ void backprop_best(
    const float* d_output, const float* gain, Long rows, Long width, Long pieces,
    const unsigned char* which, const float* normed, const float* scales, float* d_products
) {
    Long row = thread(), first = row * width;
    if (row >= rows) return;
    float sum = 0, along = 0;
    for (Long unit = 0; unit < width; unit++) {
        float value = d_output[first + unit] * gain[unit];
        sum += value, along += value * normed[first + unit];
    }
    for (Long unit = 0; unit < width; unit++) {
        Long at = first + unit;
        float d_best = (d_output[at] * gain[unit] - (sum + normed[at] * along) / width) * scales[row];
        for (Long piece = 0; piece < pieces; piece++)
            d_products[at * pieces + piece] = piece == which[at] ? d_best : 0.0f;
    }
}

// A thread takes one unit of every `bands`-th row.
extern "C" __global__ void add_to_vectors(
    const float* d_output, const float* normed, const float* d_products, Long rows, Long width,
    Long pieces, Long bands, float* d_bias, float* d_gain, float* d_shift
) {
    Long band = thread() / width, unit = thread() % width;
    if (band >= bands) return;
    float gain = 0, shift = 0;
    for (Long at = band * width + unit; at < rows * width; at += bands * width)
        gain += d_output[at] * normed[at], shift += d_output[at];
    atomicAdd(d_gain + unit, gain);
    atomicAdd(d_shift + unit, shift);
    for (Long piece = 0; piece < pieces; piece++) {
        float bias = 0;
        for (Long at = band * width + unit; at < rows * width; at += bands * width)
            bias += d_products[at * pieces + piece];
        atomicAdd(d_bias + unit * pieces + piece, bias);
    }
}
