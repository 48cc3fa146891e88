"""no_dashboard_process: Ray starts its dashboard process even with the dashboard off.

All that it does then is usage reporting, and even with that disabled it asks the cloud providers'
metadata addresses where it runs. So it is not started.
"""


def no_dashboard_process() -> None:
    from ray._private.node import Node

    Node.start_api_server = lambda self, **_: None
