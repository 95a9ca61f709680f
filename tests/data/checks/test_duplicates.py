from surg.data.checks.duplicates import find_duplicates, unique_files
from surg.data.checks.findings import Findings


def test_repeated_keys_are_grouped_in_order():
    assert find_duplicates(["b", "a", None, "a", "c", None, "b"]) == [[0, 6], [1, 3]]


def test_a_second_file_for_a_frame_is_a_problem_only_if_it_differs(tmp_path):
    first, copy, different = (tmp_path / name for name in ("first", "copy", "different"))
    first.write_text("same")
    copy.write_text("same")
    different.write_text("other")
    findings = Findings()
    assert unique_files([(7, first), (7, copy), (7, different)], findings) == {7: first}
    (problem,) = findings.problems
    assert problem.startswith(f"{different}: is for the same frame as {first}")
