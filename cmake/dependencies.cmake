# What the core links. A project that uses the installed static library needs these too.
find_package(fmt CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(pugixml CONFIG REQUIRED)
find_package(simdjson CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(whynan_system REQUIRED IMPORTED_TARGET libisal libjpeg spng yaml-cpp zlib)

set(whynan_libraries
    fmt::fmt hwy::hwy pugixml::pugixml simdjson::simdjson Threads::Threads PkgConfig::whynan_system)
