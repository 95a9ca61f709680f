from surg.engine.edits.checksums import compute_checksums, shipped_checksums


def test_the_checksums_describe_the_code():
    shipped, current = shipped_checksums(), compute_checksums()
    differing = [
        module
        for module in shipped.keys() | current.keys()
        if shipped.get(module, {}).get("definitions") != current.get(module, {}).get("definitions")
    ]
    assert not differing, "These count as local edits. To ship them, run `make checksums`."
