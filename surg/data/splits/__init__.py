"""Groups frames by video, and assigns the videos to splits and folds."""
