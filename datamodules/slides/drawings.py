"""The outline files of ASAP and QuPath. Coordinates are level-0 pixels."""

import json
from xml.etree import ElementTree

import shapely
from shapely.geometry import shape

Shapes = list[tuple[str, shapely.Geometry]]
"""Each outline with the name of its group or class."""
UNNAMED = "(unnamed)"


def _repaired(geometry: shapely.Geometry) -> shapely.Geometry:
    """Hand-drawn outlines often cross themselves."""
    return shapely.make_valid(geometry, method="structure", keep_collapsed=False)


def asap_shapes(content: bytes) -> Shapes:
    root = ElementTree.fromstring(content)
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"it holds <{root.tag}>, not <ASAP_Annotations>")
    shapes = []
    for annotation in root.iterfind("Annotations/Annotation"):
        points = sorted(annotation.iterfind("Coordinates/Coordinate"), key=lambda point: int(point.get("Order", 0)))
        if len(points) >= 3 and annotation.get("Type") != "PointSet":
            # ASAP writes the decimal comma of its computer's locale.
            ring = [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]
            group = annotation.get("PartOfGroup", "None").strip()
            shapes.append((UNNAMED if group == "None" else group, _repaired(shapely.Polygon(ring))))
    return shapes


def qupath_shapes(content: bytes) -> Shapes:
    """The annotations that have an area. QuPath exports a collection, a list of features or a single one."""
    parsed = json.loads(content)
    shapes = []
    for feature in parsed if isinstance(parsed, list) else parsed.get("features", [parsed]):
        properties = feature.get("properties") or {}
        kind = properties.get("objectType", properties.get("object_type", "annotation"))
        if kind == "annotation" and (area := shape(feature["geometry"])).area:
            given = properties.get("classification") or {}
            # A derived class, such as `Tumor: Positive`, is a list of names.
            shapes.append((given.get("name") or ": ".join(given.get("names", [UNNAMED])), _repaired(area)))
    return shapes
