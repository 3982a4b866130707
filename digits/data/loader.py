"""The batch of any step, as a function of the seed and the step number."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from digits.config.schema import Config
from digits.data.batch import Batch, to_device, to_model_input
from digits.data.datasets import ImageDataset
from digits.data.fetchers import DeviceFetcher, FetchRequest, Samples, create_fetcher
from digits.data.sampling import StepSampler
from digits.distributed.ranks import SINGLE_PROCESS, Ranks
from digits.distributed.seeding import derive_seed, draw_uniform
from digits.images.content import mix_bits
from digits.transforms.base import EpochSeeds, TransformContext
from digits.transforms.mixup import Mixer
from digits.transforms.pipeline import TransformPipeline

# Pixel values that are fetched and augmented at once. On a CPU, this is what fits its cache.
BLOCK_VALUES = {"cpu": 2048 * 784, "cuda": 32768 * 784}


class LoaderOptions(NamedTuple):
    pads_last_batch: bool = False  # Pad and mask it, so that every step has the same shapes.
    has_tabulated_draws: bool = False  # Take augmentation's numbers from torch's generator.
    # Mix each image with one of its own batch, and shuffle a large data set in runs.
    has_local_reads: bool = True


class StepLoader:
    """`seek` runs on the host. `load_block` and `get_batch` are functions of device tensors.

    A block is a few consecutive steps of an epoch. Its images are fetched and augmented together,
    because a small batch cannot amortize the launch of the transforms' many kernels.
    """

    def __init__(
        self,
        dataset: ImageDataset,
        config: Config,
        context: TransformContext,
        ranks: Ranks = SINGLE_PROCESS,
        options: LoaderOptions = LoaderOptions(),  # noqa: B008
    ) -> None:
        self.dataset, self.seed, self.options = dataset, config.seed, options
        self.device = device = context.device
        self.fetcher = create_fetcher(dataset, config.data, device)
        self.transforms = TransformPipeline(config.augment, context)
        self._mixer = Mixer(config.augment, context) if config.augment.mixes_images else None
        self.sampler = sampler = StepSampler(
            len(dataset),
            int(config.batch_size),
            self.seed,
            ranks.rank,
            ranks.world_size,
            in_runs=options.has_local_reads and dataset.prefers_runs,
        )
        # An image's partner is half a batch away. If this rank has it too, it is read only once.
        self._shift = shift = sampler.batch_size // 2
        is_even = not (sampler.batch_size % ranks.world_size or shift % ranks.world_size)
        self._reads_partners = bool(self._mixer) and not (options.has_local_reads and is_even)
        max_images = BLOCK_VALUES.get(device.type, 0) // math.prod(dataset.shape) * ranks.world_size
        # A user's Dataset can be slow, and a signal must not wait for many steps' worth of it.
        max_steps = 1 if dataset.is_lazy else max(1, max_images // sampler.batch_size)
        self._block_count = math.ceil(sampler.steps_per_epoch / max_steps)
        self._block_steps = math.ceil(sampler.steps_per_epoch / self._block_count)

        def allocate(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        pixels, targets = self.fetcher.fetch_request(FetchRequest(np.arange(2) % len(dataset)))
        self.filler_images = to_model_input(pixels)  # For a rank with too few images.
        # The inputs, which `seek` fills. The second axis of `_indices` is for mixup's partners.
        block_shape, copy_count = (
            (self._block_steps, sampler.local_size),
            2 if self._reads_partners else 1,
        )
        is_streamed = not isinstance(self.fetcher, DeviceFetcher)  # Then it holds only one block.
        self._indices = allocate(1 if is_streamed else self._block_count, copy_count, *block_shape)
        self._seed_values = allocate(len(EpochSeeds._fields))
        self._seeds = EpochSeeds(*self._seed_values)
        table_size = len(dataset) if options.has_tabulated_draws else 0
        self._draw_table = allocate(table_size, self.transforms.draw_count, dtype=torch.float32)
        self._streamed = [
            allocate(self._indices.numel() if is_streamed else 0, *each.shape[1:], dtype=each.dtype)
            for each in (pixels, targets)
        ]
        # The outputs: images and targets, and with mixup the partners' targets and the weights.
        templates = [self.filler_images, targets]
        if self._mixer:
            templates += [targets, self._mixer.mixup_weights]
        self._block = [allocate(*block_shape, *t.shape[1:], dtype=t.dtype) for t in templates]
        self._positions = to_device(sampler.positions, device)
        self._is_padded = options.pads_last_batch and bool(len(dataset) % sampler.batch_size)

        self._position = -1, -1  # The epoch and block that `seek` last prepared.
        self._stream: Generator[tuple[np.ndarray, Samples]] | None = None
        self._sizes = sampler.local_size, sampler.batch_size
        self.is_block_stale = True

    @property
    def has_full_batch(self) -> bool:
        """Whether `get_batch` will return its usual shapes."""
        return self._sizes[1] == self.sampler.batch_size

    def seek(self, step: int) -> None:
        """Upload a new epoch's order and seeds, and a new block's streamed samples."""
        epoch, epoch_step = divmod(step, self.sampler.steps_per_epoch)
        position = epoch, epoch_step // self._block_steps
        if not self._is_padded:
            self._sizes = self.sampler.get_local_size(step), self.sampler.get_global_size(step)
        self.is_block_stale = position != self._position
        if epoch != self._position[0]:
            self._upload_epoch(epoch)
        if self.is_block_stale and not isinstance(self.fetcher, DeviceFetcher):
            self._upload_streamed_block(*position)
        self._position = position

    def load_block(self, step: Tensor) -> None:
        """Fetch and augment the block that contains `step`."""
        if isinstance(self.fetcher, DeviceFetcher):
            block_index = step % self.sampler.steps_per_epoch // self._block_steps
            indices = self._indices.index_select(0, block_index).flatten()
            pixels, targets = self.fetcher.fetch(indices, self._seeds.fetch)
        else:
            indices, (pixels, targets) = self._indices.flatten(), self._streamed
        if self.options.has_tabulated_draws:
            draws = self._draw_table.index_select(0, indices)
        else:
            draws = draw_uniform(self._seeds.augment, indices, self.transforms.draw_count)
        state = self.transforms(to_model_input(pixels), targets, indices, self._seeds, draws)
        if self._mixer:
            self._mixer(state, self._split_partners)
        outputs = state.images, state.labels, state.mixed_labels, state.mix
        for buffer, values in zip(self._block, outputs, strict=False):
            buffer.flatten(0, 1).copy_(values)  # type: ignore[arg-type]

    def get_batch(self, step: Tensor) -> Batch:
        sampler, (local_size, global_size) = self.sampler, self._sizes
        epoch_step = step % sampler.steps_per_epoch
        offset = epoch_step % self._block_steps
        fields = [buffer.index_select(0, offset)[0] for buffer in self._block]
        if not self.has_full_batch:
            fields = [field[:local_size] for field in fields]
        batch = Batch(fields[0], fields[1], global_size, *fields[2:])
        if not self._is_padded:
            return batch
        size = (sampler.count - epoch_step * sampler.batch_size).clamp_(max=sampler.batch_size)
        return batch._replace(global_size=size, mask=self._positions < size)

    def __getitem__(self, step: int) -> Batch:
        self.seek(step)
        counter = torch.full((), step, device=self.device)
        self.load_block(counter)
        return self.get_batch(counter)

    def sample_images(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The same training images on every rank: pixels, augmented pixels and targets."""
        seed = derive_seed(self.seed, "sample")
        generator = torch.Generator().manual_seed(seed)
        indices = torch.randperm(len(self.dataset), generator=generator)[:count]
        pixels, targets = self.fetcher.fetch_request(FetchRequest(indices.numpy(), seed))
        draws = torch.rand(
            len(indices), self.transforms.draw_count, generator=generator.manual_seed(seed)
        )
        seeds = EpochSeeds(*torch.zeros_like(self._seed_values))
        indices, draws = indices.to(self.device), draws.to(self.device)
        state = self.transforms(to_model_input(pixels), targets, indices, seeds, draws)
        return pixels, state.images.mul_(255).round_().to(torch.uint8), targets

    def close(self) -> None:
        """Stop any worker processes."""
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _split_partners(self, values: Tensor) -> tuple[Tensor, ...]:
        """Return the rows of a block's own samples, and those of their partners."""
        if self._reads_partners:
            return values.tensor_split(2)
        batches = values.unflatten(0, (self._block_steps, -1))
        return values, batches.roll(-self._shift // self.sampler.num_replicas, 1).flatten(0, 1)

    def _select_indices(self, epoch: int, order: np.ndarray, blocks: range) -> np.ndarray:
        """Return the rows of `_indices` for some blocks."""
        steps = range(blocks.start * self._block_steps, blocks.stop * self._block_steps)
        shape = len(blocks), 1, self._block_steps, self.sampler.local_size
        indices = self.sampler.select_indices(order, steps).reshape(shape)
        if not self._reads_partners:
            return indices
        if self.options.has_local_reads:
            partners = self.sampler.select_indices(order, steps, self._shift).reshape(shape)
            return np.concatenate([indices, partners], 1)
        key = np.uint64(derive_seed(self.seed, "partner", epoch))
        partners = mix_bits(indices.astype(np.uint64) + key) % np.uint64(len(self.dataset))
        return np.concatenate([indices, partners.astype(np.int64)], 1)

    def _upload_epoch(self, epoch: int) -> None:
        augment, mixup, fetch = (
            derive_seed(self.seed, x, epoch) for x in ("augment", "mixup", "read")
        )
        if isinstance(self.fetcher, DeviceFetcher):
            fetch = self.fetcher.derive_device_seed(fetch)
            order, blocks = self.sampler.compute_order(epoch), range(self._block_count)
            self._indices.copy_(to_device(self._select_indices(epoch, order, blocks), self.device))
        seeds = [epoch, augment, derive_seed(self.seed, "flip"), mixup, fetch]
        self._seed_values.copy_(to_device(np.array(seeds), self.device))
        if self.options.has_tabulated_draws:
            table = torch.rand(
                self._draw_table.shape, generator=torch.Generator().manual_seed(augment)
            )
            self._draw_table.copy_(to_device(table.numpy(), self.device))

    def _upload_streamed_block(self, epoch: int, block_index: int) -> None:
        last_epoch, last_block = self._position
        is_next = (epoch - last_epoch) * self._block_count + block_index - last_block == 1
        if self._stream is None or not is_next:
            self.close()
            self._stream = self._stream_blocks(epoch, block_index)
        indices, samples = next(self._stream)
        self._indices.copy_(to_device(indices, self.device))
        copy_count = indices.shape[1]
        for buffer, values in zip(self._streamed, samples, strict=True):
            for target, source in zip(
                buffer.tensor_split(copy_count), values.tensor_split(copy_count), strict=True
            ):
                target[: len(source)] = source

    def _stream_blocks(self, epoch: int, block_index: int) -> Generator[tuple[np.ndarray, Samples]]:
        current, ahead = itertools.tee(self._generate_requests(epoch, block_index))
        with closing(self.fetcher.iterate(request for _, request in ahead)) as samples:
            yield from zip((indices for indices, _ in current), samples, strict=True)

    def _generate_requests(
        self, first_epoch: int, first_block: int
    ) -> Iterator[tuple[np.ndarray, FetchRequest]]:
        """Yield each block's indices and request. Padding is read only if it is trained on."""
        sampler, last_step = self.sampler, self.sampler.steps_per_epoch - 1
        is_full = self._is_padded or (self._mixer and not self._reads_partners)
        last_size = sampler.local_size if is_full else sampler.get_local_size(last_step)
        last_block_size = last_step % self._block_steps * sampler.local_size + last_size
        for epoch in itertools.count(first_epoch):
            order, seed = sampler.compute_order(epoch), derive_seed(self.seed, "read", epoch)
            for index in range(first_block if epoch == first_epoch else 0, self._block_count):
                indices = self._select_indices(epoch, order, range(index, index + 1))
                size = last_block_size if index == self._block_count - 1 else None
                rows = indices.reshape(indices.shape[1], -1)
                yield indices, FetchRequest(rows[:, :size].ravel(), seed)
