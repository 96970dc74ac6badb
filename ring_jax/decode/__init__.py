"""Arrays in, arrays out: the sampler, beam search and likelihoods. Nothing here knows of text."""
