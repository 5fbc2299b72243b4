#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

namespace cg = cooperative_groups;

__global__ void tile_sums(int4* out) {
  __shared__ int ranks[64];
  cg::thread_block block = cg::this_thread_block();
  cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
  ranks[block.thread_rank()] = block.thread_rank();
  block.sync();
  int4& own = out[cg::this_grid().thread_rank()];
  own.x = cg::reduce(tile, ranks[block.size() - 1 - block.thread_rank()], cg::plus<int>());
  own.y = tile.shfl(int(block.thread_rank()), 2);
  own.z = tile.ballot(tile.thread_rank() == tile.meta_group_rank());
  cg::sync(tile);
  own.w = tile.meta_group_size();
}
