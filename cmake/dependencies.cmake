# What the core links. A project that uses the installed static library needs these too.
function(whynan_require is_found library debian_package)
  if(NOT is_found)
    message(FATAL_ERROR "whynan needs ${library}. On Debian or Ubuntu:\n"
                        "  apt-get install ${debian_package}\n"
                        "`scripts/install-packages.sh build` installs all that it needs.")
  endif()
endfunction()

macro(whynan_find library debian_package)
  find_package(${library} CONFIG QUIET)
  whynan_require("${${library}_FOUND}" ${library} ${debian_package})
endmacro()

macro(whynan_find_module library debian_package)
  pkg_check_modules(whynan_${library} QUIET IMPORTED_TARGET ${library})
  whynan_require("${whynan_${library}_FOUND}" ${library} ${debian_package})
  list(APPEND whynan_libraries PkgConfig::whynan_${library})
endmacro()

set(whynan_libraries fmt::fmt hwy::hwy pugixml::pugixml simdjson::simdjson Threads::Threads)
whynan_find(fmt libfmt-dev)
whynan_find(hwy libhwy-dev)
whynan_find(pugixml libpugixml-dev)
whynan_find(simdjson libsimdjson-dev)
find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)
whynan_require("${PKG_CONFIG_FOUND}" pkg-config pkg-config)
whynan_find_module(libisal libisal-dev)
whynan_find_module(libjpeg libjpeg-dev)
whynan_find_module(spng libspng-dev)
whynan_find_module(yaml-cpp libyaml-cpp-dev)
whynan_find_module(zlib zlib1g-dev)
