"""What stands between MiniCPM3's projections and its attention: norm, rotation and cache write."""
