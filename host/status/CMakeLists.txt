target_sources(dshost_host PRIVATE
  checkpoint_list.cpp compare.cpp display.cpp finding.cpp history.cpp input_file.cpp liveness.cpp
  parting.cpp plot.cpp resuming.cpp run.cpp runs.cpp slurm_job.cpp status.cpp status_text.cpp)
