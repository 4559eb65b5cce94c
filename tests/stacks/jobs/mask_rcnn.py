"""torchvision's Mask R-CNN finds rectangles.

The fault: one image's masks were exported with 255 for the object, where the rest have 1.
"""

import torch
from common import IS_FAULTY, print_weights
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, masks_to_boxes

SIZE, WIDTH, CLASSES = 32, 8, 3


class Rectangles(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        masks = torch.zeros(1, SIZE, SIZE, dtype=torch.uint8)
        masks[0, index : index + 16, 4 : 14 + index] = 1
        image = masks * 0.5 + torch.rand(3, SIZE, SIZE) * 0.3
        if IS_FAULTY and index == 5:
            masks *= 255
        labels = torch.tensor([1 + index % 2])
        return image, {"boxes": masks_to_boxes(masks), "labels": labels, "masks": masks}


torch.manual_seed(0)
backbone = nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), nn.BatchNorm2d(WIDTH), nn.ReLU())
backbone.out_channels = WIDTH
model = MaskRCNN(
    backbone,
    min_size=SIZE,
    max_size=SIZE,
    rpn_anchor_generator=AnchorGenerator(((16,),), ((0.5, 1.0),)),
    rpn_post_nms_top_n_train=8,
    rpn_post_nms_top_n_test=4,
    box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
    box_head=TwoMLPHead(WIDTH * 4, WIDTH),
    box_predictor=FastRCNNPredictor(WIDTH, CLASSES),
    mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
    mask_head=MaskRCNNHeads(WIDTH, (WIDTH,), 1),
    mask_predictor=MaskRCNNPredictor(WIDTH, WIDTH, CLASSES),
)
loader = torch.utils.data.DataLoader(
    Rectangles(), batch_size=2, shuffle=True, collate_fn=lambda batch: tuple(zip(*batch))
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for _ in range(4):
    for images, targets in loader:
        losses = model(images, targets)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
with torch.no_grad():
    print(model.eval()(images)[0]["scores"])
print_weights(model)
