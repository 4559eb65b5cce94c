"""A U-Net of diffusers learns to predict noise, with Min-SNR weights, and then draws an image.

The fault: the schedule is rescaled to end at an SNR of zero, by which the weights divide.
"""

import torch
import torch.nn.functional as F
from common import IS_FAULTY, print_weights
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel, compute_snr

TIMESTEPS = 20

torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(8, 8),
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
    layers_per_block=1,
    norm_num_groups=2,
)
scheduler = DDPMScheduler(TIMESTEPS, rescale_betas_zero_snr=IS_FAULTY)
average = EMAModel(unet.parameters())
optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
for images in torch.utils.data.DataLoader(torch.rand(40, 3, 8, 8) * 2 - 1, 4, shuffle=True):
    noise, timesteps = torch.randn_like(images), torch.randint(TIMESTEPS, (len(images),))
    predicted = unet(scheduler.add_noise(images, noise, timesteps), timesteps).sample
    snr = compute_snr(scheduler, timesteps)
    weights = snr.clamp(max=5) / snr
    loss = (F.mse_loss(predicted, noise, reduction="none").mean((1, 2, 3)) * weights).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(unet.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    average.step(unet.parameters())
average.copy_to(unet.parameters())
print(DDPMPipeline(unet, scheduler)(num_inference_steps=2, output_type="np").images.sum())
print_weights(unet)
