target_sources(nearlight_ops PRIVATE dispatch.cpp sol.cpp validate.cpp)
