"""Writes small EndoVis downloads, original and preprocessed."""

import numpy as np

from tests.data.expected import (
    LEFT,
    RIGHT,
    Download,
    draw_image,
    draw_mask,
    save,
)

TYPES_2017 = [
    "background",
    "Bipolar Forceps",
    "Prograsp Forceps",
    "Large Needle Driver",
    "Vessel Sealer",
    "Grasping Retractor",
    "Monopolar Curved Scissors",
    "Other",
]
TYPES_2018 = [
    *TYPES_2017[:4],
    "Monopolar Curved Scissors",
    "Ultrasound Probe",
    "Suction Instrument",
    "Clip Applier",
]


def types(names, *ids, scale=1):
    return [(scale * number, names[number]) for number in ids]


def endovis2017(root):
    def bordered(inner, border=0):
        whole = np.full((1080, 1920, *inner.shape[2:]), border, np.uint8)
        whole[28:1052, 320:1600] = inner
        return whole

    download, shape = Download(root), (1024, 1280)
    across = np.s_[12:16, 0:30]  # overlaps LEFT
    nowhere = np.s_[0:0, 0:0]
    sequences = {
        1: [
            ("Maryland_Bipolar_Forceps_labels", LEFT, 10, 1),
            ("Left_Prograsp_Forceps_labels", nowhere, 0, 2),
            ("Right_Prograsp_Forceps_labels", nowhere, 0, 2),
            ("Other_labels", across, 40, 7),
        ],
        3: [
            ("Left_Large_Needle_Driver_labels", LEFT, 20, 3),
            ("Right_Large_Needle_Driver_labels", across, 30, 3),
        ],
        7: [("Left_Bipolar_Forceps", nowhere, 0, 1), ("Right_Vessel_Sealer", RIGHT, 30, 4)],
    }
    for number, instruments in sequences.items():
        folder = root / f"instrument_{'1_4' if number < 5 else '5_8'}_training"
        folder /= f"instrument_dataset_{number}"
        image = bordered(draw_image(download.shade, shape), 15)
        save(folder / "right_frames/frame000.png", draw_image(0))
        download.expect(
            save(folder / "left_frames/frame000.png", image),
            [
                save(
                    folder / f"ground_truth/{name}/frame000.png",
                    bordered(draw_mask([(where, part)], 0, shape)),
                )
                for name, where, part, _ in instruments
            ],
            f"seq{number}",
            [(where, TYPES_2017[kind]) for _, where, _, kind in instruments],
            False,
            shape,
        )
    labels = root / "instrument_2017_test/instrument_2017_test/instrument_dataset_1"
    save(labels / "TypeSegmentationRescaled/frame225.png", draw_image(0))
    save(labels / "BinarySegmentation/frame225.png", draw_mask([(LEFT, 255)]))
    image = root / "instrument_1_4_testing/instrument_dataset_1/left_frames/frame225.png"
    mask = bordered(draw_mask([(RIGHT, 5)], 0, shape))
    download.expect(
        save(image, bordered(draw_image(download.shade, shape), 15)),
        [save(labels / "TypeSegmentation/frame225.png", mask)],
        "seq1",
        [(RIGHT, "Grasping Retractor")],
        True,
        shape,
    )
    return download


RELEASES_2018 = {
    1: "miccai_challenge_2018_release_1",
    2: "miccai_challenge_2018_release_1",
    6: "miccai_challenge_release_2",
    15: "miccai_challenge_release_4",
}


def endovis2018_scene(root):
    download = Download(root)
    classes = [((125, 255, 12), "Wrist"), ((187, 155, 25), "Thread"), ((128, 155, 25), "Thread")]
    folders = [
        (f"{release}/seq_{n}", f"seq{n}", n in (2, 15)) for n, release in RELEASES_2018.items()
    ]
    for folder, video, in_test in [*folders, ("test_data/seq_1", "test_seq1", True)]:
        image, mask = f"{folder}/left_frames/frame000.png", f"{folder}/labels/frame000.png"
        download.add(image, mask, video, classes, in_test, (0, 0, 0))
    return download


def endovis2018_types(root):
    download = Download(root)
    for index, (number, release) in enumerate(RELEASES_2018.items()):
        part = "val" if number in (2, 15) else "train"
        save(root / f"{release}/seq_{number}/labels/frame007.png", draw_mask([], (255, 55, 0)))
        download.add(
            f"{release}/seq_{number}/left_frames/frame007.png",
            f"ISINet_Train_Val/{part}/annotations/seq_{number}_frame007.png",
            f"seq{number}",
            types(TYPES_2018, 1, 4 + index),
            part == "val",
        )
    return download


def ternaus(root):
    download = Download(root)
    for number in (1, 2, 3, 6, 8):
        folder = f"cropped_train/instrument_dataset_{number}"
        save(root / folder / "parts_masks/frame000.png", draw_mask([(LEFT, 85)]))
        download.add(
            f"{folder}/images/frame000.jpg",
            f"{folder}/instruments_masks/frame000.png",
            f"seq{number}",
            types(TYPES_2017, 7, min(number, 6), scale=32),
            number in (1, 3),
        )
    return download


def isinet2017(root):
    download = Download(root)
    for fold, sequences in enumerate([(1, 3), (2, 5), (4, 8), (6, 7)]):
        for number in sequences:
            download.add(
                f"fold{fold}/images/seq{number}_frame000.png",
                f"fold{fold}/annotations/seq{number}_frame000.png",
                f"seq{number}",
                types(TYPES_2017, 1, 4 + fold),
                fold == 0,
            )
    return download


def isinet2018(root):
    download = Download(root)
    for number, kind in ((1, 4), (3, 5), (2, 6), (9, 7)):
        part = "val" if number in (2, 9) else "train"
        download.add(
            f"ISINet_Train_Val/{part}/images/seq_{number}_frame000.png",
            f"ISINet_Train_Val/{part}/annotations/instrument/seq{number}_frame000.png",
            f"seq{number}",
            types(TYPES_2018, 1, kind),
            part == "val",
        )
    return download


def _binary(download, image, mask_name, video, in_test):
    masks = [
        save(download.root / mask_name.format(kind), draw_mask([(where, 255)]))
        for kind, where in ((2, LEFT), (6, RIGHT))
    ]
    regions = [(LEFT, "Prograsp Forceps"), (RIGHT, "Suction Instrument")]
    image = save(download.root / image, draw_image(download.shade))
    download.expect(image, masks, video, regions, in_test)


def isinet_instances(root):
    download = Download(root)
    for part, number in (("train", 1), ("train", 3), ("train", 16), ("val", 5)):
        stem = f"seq_{number}_frame001"
        masks = f"{part}/binary_annotations/{stem}_class{{}}_inst0.png"
        _binary(download, f"{part}/images/{stem}.png", masks, f"seq{number}", part == "val")
    return download


def resized2017(root):
    download = Download(root)
    for part, number in (("train", 1), ("train", 2), ("val1", 1), ("val10", 10)):
        download.add(
            f"endovis2017/{part}/image/seq_{number}_frame000.bmp",
            f"endovis2017/{part}/label/seq_{number}_frame000.bmp",
            f"seq{number}",
            types(TYPES_2017, 3, 5),
            part != "train",
        )
    return download


def surgicalsam2017(root):
    download = Download(root)
    for number in (1, 2, 3, 4, 5):
        save(root / f"endovis_2017/1/images/seq{number}/00000.png", draw_image(0))
        save(root / f"endovis_2017/1/annotations/seq{number}/00000.png", draw_mask([]))
        download.add(
            f"endovis_2017/0/images/seq{number}/00000.png",
            f"endovis_2017/0/annotations/seq{number}/00000.png",
            f"seq{number}",
            types(TYPES_2017, 4, 6),
            number in (1, 3),
        )
    return download


def surgicalsam2018(root):
    download = Download(root)
    for part, number in (("train/0", 1), ("train/0", 3), ("train/0", 4), ("val", 2)):
        save(root / f"endovis_2018/train/12/images/seq{number}/00009.png", draw_image(0))
        image = f"endovis_2018/{part}/images/seq{number}/00000.png"
        masks = f"endovis_2018/{part}/binary_annotations/seq{number}/00000_class{{}}.png"
        _binary(download, image, masks, f"seq{number}", part == "val")
    return download
