"""Writes a small download in every layout, and records what importing it should give.

Values, colours and names are typed in from the datasets' descriptions, not taken from `surg`.
"""

import json

import av

from tests.data.endovis_downloads import (
    endovis2017,
    endovis2018_scene,
    endovis2018_types,
    isinet2017,
    isinet2018,
    isinet_instances,
    resized2017,
    surgicalsam2017,
    surgicalsam2018,
    ternaus,
)
from tests.data.expected import (
    EDGE,
    HEIGHT,
    IGNORED,
    LEFT,
    RIGHT,
    WIDTH,
    Download,
    draw_image,
    draw_mask,
    save,
)


def cholecseg8k(root):
    download = Download(root, allows_undeclared=True)
    classes = [(31, "Grasper"), (32, "L-hook Electrocautery"), (255, IGNORED)]
    for video, clip, frame in (("01", 80, 99), ("01", 80, 100), ("12", 0, 0), ("48", 561, 561)):
        stem = f"video{video}/video{video}_{clip:05}/frame_{frame}_endo"
        save(root / f"{stem}_mask.png", draw_mask([(LEFT, 21)]))
        mask = f"{stem}_watershed_mask.png"
        download.add(f"{stem}.png", mask, f"video{video}", classes, None, (50, 50, 50))
    return download


def write_video(path, frames, codec="mpeg4"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=60, options={"bf": "2", "b": "2M"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def sar_rarp50(root):
    download = Download(root)
    regions = [(LEFT, "Needle Holder"), (RIGHT, "Catheter"), (EDGE, "Shaft")]
    mask = draw_mask([(LEFT, 7), (RIGHT, 9), (EDGE, 3)], (0, 0, 0))
    folders = {
        "train1/video_01": ("video_01", [0, 60]),
        "train1/video_11_1": ("video_11", [60]),
        "train2/video_11_2": ("video_11", [60]),
        "test/video_41": ("video_41", [60]),
    }
    for folder, (video, indices) in folders.items():
        path, frames = root / folder / "video_left.avi", [draw_image(250)] * 63
        for index in indices:
            frames[index] = draw_image(download.shade)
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
    """Return COCO's uncompressed run lengths: down the columns, starting with the background."""
    counts, current = [0], 0
    for pixel in draw_mask([(where, 1)]).T.ravel():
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
            image = save(root / "images" / subset / name, draw_image(download.shade))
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
