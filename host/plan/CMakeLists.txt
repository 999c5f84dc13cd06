target_sources(dshost_host PRIVATE
  choice.cpp earlier_run.cpp machine.cpp monitors.cpp placement.cpp plan.cpp plan_text.cpp
  selection.cpp settings.cpp settings_json.cpp topology.cpp trained_settings.cpp)
