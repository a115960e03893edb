from docs.generate import api, gallery

api.PAGE.write_text(api.page())
for name in gallery.SECTIONS:
    gallery.image_of(name).write_text(gallery.as_svg(gallery.picture(name)))
