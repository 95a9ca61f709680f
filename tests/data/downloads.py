"""Small downloads in every layout, with what each should import as.

Values, colours and names are typed in from the datasets' descriptions, not taken from `surg`.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np
from PIL import Image

HEIGHT, WIDTH = 32, 48
LEFT, RIGHT, EDGE = np.s_[4:20, 4:16], np.s_[10:28, 24:44], np.s_[0:2, :]
IGNORED = "(ignored)"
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


@dataclass
class Truth:
    image: Path
    masks: list[Path]
    video: str
    regions: list[tuple[tuple[slice, slice], str]]  # later ones on top
    tested: bool | None  # None where the split is drawn
    shade: int
    shape: tuple[int, int]


@dataclass
class Download:
    root: Path
    frames: list[Truth] = field(default_factory=list)
    tolerates_strays: bool = False

    @property
    def shade(self):
        """The next frame's red, by which tests know it again."""
        return 20 + 16 * len(self.frames)

    def expect(self, image, masks, video, regions, tested=None, shape=(HEIGHT, WIDTH)):
        self.frames.append(Truth(image, masks, video, regions, tested, self.shade, shape))

    def add(self, image, mask, video, classes, tested=None, fill=0):
        """`classes` holds the value and name of the class on the left, then on the right."""
        places = list(zip((LEFT, RIGHT, EDGE), classes, strict=False))
        self.expect(
            save(self.root / image, picture(self.shade)),
            [save(self.root / mask, painted([(at, value) for at, (value, _) in places], fill))],
            video,
            [(at, name) for at, (_, name) in places],
            tested,
        )


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1, quality=95)
    return path


def picture(shade, shape=(HEIGHT, WIDTH)):
    pixels = np.full((*shape, 3), 90, np.uint8)
    pixels[..., 0] = shade
    pixels[:, shape[1] // 2 :, 1] = 200
    return pixels


def painted(regions, fill=0, shape=(HEIGHT, WIDTH)):
    mask = np.full((*shape, *np.shape(fill)), fill, np.uint8)
    for where, value in regions:
        mask[where] = value
    return mask


def typed(names, *ids, scale=1):
    return [(scale * number, names[number]) for number in ids]


def endovis2017(root):
    def bordered(inner, border=0):
        whole = np.full((1080, 1920, *inner.shape[2:]), border, np.uint8)
        whole[28:1052, 320:1600] = inner
        return whole

    download, shape = Download(root), (1024, 1280)
    across = np.s_[12:16, 0:30]  # overlaps LEFT
    sequences = {
        1: [("Maryland_Bipolar_Forceps_labels", LEFT, 10, 1), ("Other_labels", across, 40, 7)],
        2: [
            ("Left_Prograsp_Forceps_labels", LEFT, 20, 2),
            ("Right_Prograsp_Forceps", across, 30, 2),
        ],
        7: [("Right_Vessel_Sealer", RIGHT, 30, 4)],
    }
    for number, instruments in sequences.items():
        folder = root / f"instrument_{'1_4' if number < 5 else '5_8'}_training"
        folder /= f"instrument_dataset_{number}"
        image = bordered(picture(download.shade, shape), 15)
        save(folder / "right_frames/frame000.png", picture(0))
        download.expect(
            save(folder / "left_frames/frame000.png", image),
            [
                save(
                    folder / f"ground_truth/{name}/frame000.png",
                    bordered(painted([(where, part)], 0, shape)),
                )
                for name, where, part, _ in instruments
            ],
            f"seq{number}",
            [(where, TYPES_2017[kind]) for _, where, _, kind in instruments],
            False,
            shape,
        )
    labels = root / "instrument_2017_test/instrument_2017_test/instrument_dataset_1"
    save(labels / "TypeSegmentationRescaled/frame225.png", picture(0))
    save(labels / "BinarySegmentation/frame225.png", painted([(LEFT, 255)]))
    image = root / "instrument_1_4_testing/instrument_dataset_1/left_frames/frame225.png"
    mask = bordered(painted([(RIGHT, 5)], 0, shape))
    download.expect(
        save(image, bordered(picture(download.shade, shape), 15)),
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
    for folder, video, tested in [*folders, ("test_data/seq_1", "test_seq1", True)]:
        image, mask = f"{folder}/left_frames/frame000.png", f"{folder}/labels/frame000.png"
        download.add(image, mask, video, classes, tested, (0, 0, 0))
    return download


def endovis2018_types(root):
    download = Download(root)
    for place, (number, release) in enumerate(RELEASES_2018.items()):
        part = "val" if number in (2, 15) else "train"
        save(root / f"{release}/seq_{number}/labels/frame007.png", painted([], (255, 55, 0)))
        download.add(
            f"{release}/seq_{number}/left_frames/frame007.png",
            f"ISINet_Train_Val/{part}/annotations/seq_{number}_frame007.png",
            f"seq{number}",
            typed(TYPES_2018, 1, 4 + place),
            part == "val",
        )
    return download


def ternaus(root):
    download = Download(root)
    for number in (1, 2, 3, 6, 8):
        folder = f"cropped_train/instrument_dataset_{number}"
        save(root / folder / "parts_masks/frame000.png", painted([(LEFT, 85)]))
        download.add(
            f"{folder}/images/frame000.jpg",
            f"{folder}/instruments_masks/frame000.png",
            f"seq{number}",
            typed(TYPES_2017, 7, min(number, 6), scale=32),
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
                typed(TYPES_2017, 1, 4 + fold),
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
            typed(TYPES_2018, 1, kind),
            part == "val",
        )
    return download


def _binary(download, image, mask_name, video, tested):
    masks = [
        save(download.root / mask_name.format(kind), painted([(where, 255)]))
        for kind, where in ((2, LEFT), (6, RIGHT))
    ]
    regions = [(LEFT, "Prograsp Forceps"), (RIGHT, "Suction Instrument")]
    image = save(download.root / image, picture(download.shade))
    download.expect(image, masks, video, regions, tested)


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
            typed(TYPES_2017, 3, 5),
            part != "train",
        )
    return download


def surgicalsam2017(root):
    download = Download(root)
    for number in (1, 2, 3, 4, 5):
        save(root / f"endovis_2017/1/images/seq{number}/00000.png", picture(0))
        save(root / f"endovis_2017/1/annotations/seq{number}/00000.png", painted([]))
        download.add(
            f"endovis_2017/0/images/seq{number}/00000.png",
            f"endovis_2017/0/annotations/seq{number}/00000.png",
            f"seq{number}",
            typed(TYPES_2017, 4, 6),
            number in (1, 3),
        )
    return download


def surgicalsam2018(root):
    download = Download(root)
    for part, number in (("train/0", 1), ("train/0", 3), ("train/0", 4), ("val", 2)):
        save(root / f"endovis_2018/train/12/images/seq{number}/00009.png", picture(0))
        image = f"endovis_2018/{part}/images/seq{number}/00000.png"
        masks = f"endovis_2018/{part}/binary_annotations/seq{number}/00000_class{{}}.png"
        _binary(download, image, masks, f"seq{number}", part == "val")
    return download


def cholecseg8k(root):
    download = Download(root, tolerates_strays=True)
    classes = [(31, "Grasper"), (32, "L-hook Electrocautery"), (255, IGNORED)]
    for video, clip, frame in (("01", 80, 99), ("01", 80, 100), ("12", 0, 0), ("48", 561, 561)):
        stem = f"video{video}/video{video}_{clip:05}/frame_{frame}_endo"
        save(root / f"{stem}_mask.png", painted([(LEFT, 21)]))
        mask = f"{stem}_watershed_mask.png"
        download.add(f"{stem}.png", mask, f"video{video}", classes, None, (50, 50, 50))
    return download


def write_video(path, frames, codec="mpeg4"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=60, options={"bf": "2", "b": "2M"})
        stream.height, stream.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def sar_rarp50(root):
    download = Download(root)
    regions = [(LEFT, "Needle Holder"), (RIGHT, "Catheter"), (EDGE, "Shaft")]
    mask = painted([(LEFT, 7), (RIGHT, 9), (EDGE, 3)], (0, 0, 0))
    folders = {
        "train1/video_01": ("video_01", [0, 60]),
        "train1/video_11_1": ("video_11", [60]),
        "train2/video_11_2": ("video_11", [60]),
        "test/video_41": ("video_41", [60]),
    }
    for folder, (video, indices) in folders.items():
        path, frames = root / folder / "video_left.avi", [picture(250)] * 63
        for index in indices:
            frames[index] = picture(download.shade)
            masks = [save(root / folder / f"segmentation/{index:09}.png", mask)]
            download.expect(path, masks, video, regions, video == "video_41")
        write_video(path, frames)
    return download


OWN_CLASSES = [(1, "grasper"), (7, "pince à clips"), (255, IGNORED)]
CLASSES_CSV = "id,name\n0,background\n1,grasper\n7,pince à clips\n"


def frames_csv(root):
    download, lines = Download(root), ["image,mask,video,split"]
    for number, (video, split) in enumerate(
        [*zip("aabc", ["train", "train", "val", "test"], strict=True)]
    ):
        image, mask = f"vidéos/frame {number}.png", f"seg/{number}.png"
        download.add(image, mask, video, OWN_CLASSES, split == "test")
        lines.append(f"{image},{mask},{video},{split}")
    (root / "frames.csv").write_text("\n".join(lines) + "\n", "utf-8")
    (root / "classes.csv").write_text(CLASSES_CSV, "utf-8")
    return download


def folders(root):
    download = Download(root)
    for video, number in (("case1", 9), ("case1", 10), ("case2", 9), ("case3", 9)):
        stem = f"{video}_frame{number}"
        download.add(f"images/{stem}.jpg", f"masks/{stem}_mask.png", video, OWN_CLASSES)
    (root / "classes.csv").write_text(CLASSES_CSV, "utf-8")
    return download


def column_runs(where):
    """COCO's uncompressed run lengths: down the columns, starting with the background."""
    counts, current = [0], 0
    for pixel in painted([(where, 1)]).T.ravel():
        if pixel != current:
            counts.append(0)
            current = pixel
        counts[-1] += 1
    return {"counts": counts, "size": [HEIGHT, WIDTH]}


def coco(root):
    download = Download(root)
    (root / "annotations").mkdir(parents=True)
    for subset, videos in (("Train", ["op1", "op2", "op3"]), ("Test", ["op4"])):
        path = root / f"annotations/instances_{subset}.json"
        document = {
            "licenses": [{"name": "", "id": 0, "url": ""}],
            "categories": [
                {"id": 1, "name": "grasper", "supercategory": ""},
                {"id": 2, "name": "hook", "supercategory": ""},
            ],
            "images": [],
            "annotations": [],
        }
        for number, video in enumerate(videos, 1):
            name = f"{video}/frame_000000.PNG"
            entry = {"id": number, "width": WIDTH, "height": HEIGHT, "file_name": name}
            document["images"].append(entry)
            for kind, outline in ((1, [[4, 4, 16, 4, 16, 20, 4, 20]]), (2, column_runs(RIGHT))):
                annotation = {
                    "id": 2 * number + kind,
                    "image_id": number,
                    "category_id": kind,
                    "segmentation": outline,
                    "iscrowd": kind - 1,
                    "attributes": {"occluded": False},
                }
                document["annotations"].append(annotation)
            image = save(root / "images" / subset / name, picture(download.shade))
            download.expect(
                image, [], video, [(LEFT, "grasper"), (RIGHT, "hook")], subset == "Test"
            )
        path.write_text(json.dumps(document), "utf-8")
    return download


# Each builder, with the importer that is to read its download.
LAYOUTS = {
    endovis2017: "endovis2017",
    endovis2018_scene: "endovis2018",
    endovis2018_types: "endovis2018",
    ternaus: "ternaus",
    isinet2017: "isinet",
    isinet2018: "isinet",
    isinet_instances: "isinet",
    resized2017: "isinet",
    surgicalsam2017: "surgicalsam",
    surgicalsam2018: "surgicalsam",
    cholecseg8k: "cholecseg8k",
    sar_rarp50: "sar-rarp50",
    frames_csv: "csv",
    folders: "folders",
    coco: "coco",
}
