import sys

import pytest

from surg.tracking.store import connect
from tests.support import command

KILLED_WHILE_CREATING = """
import os, surg, sqlalchemy
from surg.tracking.store import connect

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def exit_during_migration(connection, cursor, statement, *_):
    if "ADD COLUMN" in statement:
        os._exit(9)

connect()
"""


@pytest.mark.slow
def test_a_kill_while_the_mlflow_store_is_created_leaves_it_usable():
    command(sys.executable, "-c", KILLED_WHILE_CREATING, status=9)
    client = connect()
    assert client.get_experiment(client.create_experiment("after")).name == "after"
