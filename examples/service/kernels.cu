// Pixels are RGBA, in rows. All arithmetic is on integers, so every device gives the same bytes.

// Beyond a border, the border repeats.
__device__ uchar4 pixel_at(const uchar4* image, int x, int y, int width, int height) {
  return image[min(max(y, 0), height - 1) * width + min(max(x, 0), width - 1)];
}

// Blurs along (dx, dy). Weighting by alpha keeps the colour of invisible pixels from bleeding.
extern "C" __global__ void blur(const uchar4* image, uchar4* out, int width, int height, int dx,
                                int dy) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= width * height) return;
  const int taps[] = {1, 6, 15, 20, 15, 6, 1};
  int r = 0, g = 0, b = 0, total = 0;
  for (int k = -3; k <= 3; ++k) {
    const uchar4 p = pixel_at(image, i % width + k * dx, i / width + k * dy, width, height);
    const int weight = taps[k + 3] * p.w;
    r += weight * p.x;
    g += weight * p.y;
    b += weight * p.z;
    total += weight;
  }
  const int divisor = max(total, 1);
  out[i] = make_uchar4(r / divisor, g / divisor, b / divisor, (total + 63) / 64);
}

// Rounds a channel to one of six levels, and darkens it.
__device__ int paint(int channel, int light) { return (channel + 25) / 51 * 51 * light / 255; }

// Flattens the colours of `smooth` and inks its edges. Alpha comes from `original`.
extern "C" __global__ void ink(const uchar4* smooth, const uchar4* original, uchar4* out, int width,
                               int height) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= width * height) return;
  int across = 0, down = 0;
  for (int dy = -1; dy <= 1; ++dy) {
    for (int dx = -1; dx <= 1; ++dx) {
      const uchar4 p = pixel_at(smooth, i % width + dx, i / width + dy, width, height);
      const int luma = (77 * p.x + 150 * p.y + 29 * p.z) / 256;
      across += dx * (2 - dy * dy) * luma;
      down += dy * (2 - dx * dx) * luma;
    }
  }
  const int edge = max(across, -across) + max(down, -down);
  const int light = min(max(375 - 3 * edge, 0), 255);
  const uchar4 p = smooth[i];
  out[i] = make_uchar4(paint(p.x, light), paint(p.y, light), paint(p.z, light), original[i].w);
}

// One block for each thumbnail. Writes the mean of its visible pixels, as three channels.
extern "C" __global__ void mean_colour(const uchar4* thumbnails, int pixels, int* colours) {
  __shared__ int sums[4];
  if (threadIdx.x < 4) sums[threadIdx.x] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < pixels; i += blockDim.x) {
    const uchar4 p = thumbnails[blockIdx.x * pixels + i];
    atomicAdd(&sums[0], p.x * p.w);
    atomicAdd(&sums[1], p.y * p.w);
    atomicAdd(&sums[2], p.z * p.w);
    atomicAdd(&sums[3], (int)p.w);
  }
  __syncthreads();
  if (threadIdx.x < 3) colours[blockIdx.x * 3 + threadIdx.x] = sums[threadIdx.x] / max(sums[3], 1);
}
