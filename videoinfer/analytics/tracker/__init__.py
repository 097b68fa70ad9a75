"""The tracker, which gives boxes ids that last from frame to frame.

stream.py has the loop over frames. For each it compensates for camera motion (camera.py), matches
boxes to tracks (association.py), corrects their Kalman filters (kalman.py), and starts, confirms
and ends tracks (lifecycle.py). All that is compiled by Numba, and works on the arrays of state.py.
"""

from .standalone import Tracker
from .stream import Predictions, StreamTracker, TrackOptions, update_trackers

__all__ = ["Predictions", "StreamTracker", "TrackOptions", "Tracker", "update_trackers"]
