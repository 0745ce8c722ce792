# /// script
# dependencies = ["transformers>=5"]
# ///
"""Turn an .npz of 16 kHz speech into an .npy of the spectrograms that Whisper's encoder takes."""

import sys

import numpy as np
from transformers import WhisperFeatureExtractor

repository, speech, output = sys.argv[1:]
extract = WhisperFeatureExtractor.from_pretrained(repository)
np.save(output, [extract(x, sampling_rate=16000).input_features for x in np.load(speech).values()])
